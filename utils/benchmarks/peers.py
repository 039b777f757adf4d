"""Seconds from launching the command until 10 noise-free episodes reach a target: ours, and other libraries'.

python3 -m venv .peers
.peers/bin/pip install torch==2.13.0 stable-baselines3 sb3-contrib sbx-rl "rltools[mkl]" Box2D pygame-ce
python -m utils.benchmarks peers [--tasks Pendulum-v1 ...]      runs what is not yet in the file
python -m utils.benchmarks peers --earlier CHECKOUT             also races another checkout of d4pg
python -m utils.benchmarks peers --report                       the table, and the plot
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from d4pg.config.settings import Settings
from d4pg.networks.startup import OPTIONAL_IMPORTS
from utils.benchmarks import measuring

RESULTS = measuring.RESULTS / "time_to_target.jsonl"
OURS, FIRST, IMPORT, OUR_SIZE = "d4pg", "d4pg, first launch", "import tensorflow", "sbx-sac-our-size"
EARLIER = "d4pg, the last release"


class Race(NamedTuple):
    target: float
    caps: dict[str, float]  # each peer is stopped at this many times our median
    width: int  # of our networks on this task
    extras: tuple[str, ...] = ()


# Of the published settings, each task has those that were quickest on it.
TASKS = {
    "Pendulum-v1": Race(-200, {"sb3-ppo": 5, OUR_SIZE: 5, "rltools-sac": 5}, 64, extras=(FIRST, EARLIER, IMPORT)),
    "LunarLanderContinuous-v3": Race(200, {"sb3-ppo": 7, OUR_SIZE: 5}, 128, extras=(EARLIER,)),
    "BipedalWalker-v3": Race(300, {}, 128, extras=(EARLIER,)),
}
OUR_USUAL = {"N_STEP_RETURNS": 5, "ENV_STEPS_PER_UPDATE": 4, "TAU": 0.01}  # what suits that peer, where ours are found
_LONGEST_SECONDS = 240
_LEAN_IMPORT = f"""import gc, os, sys
gc.disable()
sys.modules.update(dict.fromkeys({OPTIONAL_IMPORTS}))
import tensorflow
os._exit(0)"""


def run_ours(env: str, seed: int, target: float, cap: float = math.inf, **settings: object) -> dict:
    """Timed from outside until the score is in eval.csv. MAX_SECONDS would change the schedules, so `cap` is apart."""
    with tempfile.TemporaryDirectory() as scratch:
        run_dir, started = Path(scratch, "run"), time.monotonic()
        process = measuring.start_training(run_dir, ENV=env, RANDOM_SEED=seed, TARGET_RETURN=target, **settings)
        while True:
            time.sleep(0.1)
            over, rows = process.poll() is not None, measuring.evaluations(run_dir)
            seconds = round(time.monotonic() - started, 1)
            if (good := [row for row in rows if row["mean_return"] >= target]) or over or seconds >= cap:
                process.terminate()
                process.wait()
                steps = (good or rows[-1:] or [{"env_steps": 0}])[0]["env_steps"]
                return {"seconds": seconds, "reached": bool(good), "env_steps": steps}


def run(contender: str, env: str, seed: int, python: Path, earlier: Path | None) -> dict:
    race = TASKS[env]
    if contender == IMPORT:
        started = time.monotonic()
        subprocess.run([sys.executable, "-c", _LEAN_IMPORT], check=True, capture_output=True)
        return {"seconds": round(time.monotonic() - started, 1), "reached": True}
    if contender == FIRST:
        with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, XDG_CACHE_HOME=empty):
            return run_ours(env, seed, race.target)
    if contender in (OURS, EARLIER):
        checkout = {"PYTHONPATH": str(earlier.resolve())} if earlier and contender == EARLIER else {}
        with mock.patch.dict(os.environ, checkout):
            if not runs_of(env, contender):
                run_ours(env, seed, race.target, NUM_STEPS_TRAIN=48)  # which fills the cache
            return run_ours(env, seed, race.target, _LONGEST_SECONDS)
    cap = race.caps[contender] * median_seconds(runs_of(env, OURS))
    return run_peer(python, contender, env, seed, race.target, cap, race.width)


def run_peer(python: Path, contender: str, env: str, seed: int, target: float, cap: float, width: int) -> dict:
    arguments = [contender, env, seed, target, cap, json.dumps(vars(Settings()) | OUR_USUAL | {"width": width})]
    command = [str(python), str(Path(__file__).with_name("peer_run.py")), *map(str, arguments)]
    output = subprocess.check_output(command, env={**os.environ, "STARTED": str(time.time())}, text=True)
    return json.loads(next(line for line in reversed(output.splitlines()) if line.startswith("{")))


def runs_of(env: str, contender: str) -> list[dict]:
    return [run for run in measuring.read_results(RESULTS) if (run["env"], run["contender"]) == (env, contender)]


def median_seconds(runs: list[dict]) -> float:
    return statistics.median(run["seconds"] for run in runs)


def report() -> None:
    from matplotlib.figure import Figure

    tasks = {env: race for env, race in TASKS.items() if runs_of(env, OURS)}
    figure = Figure(figsize=(7.5, 1.6 * len(tasks)), layout="constrained")
    print("| Task | Contender | Seconds, by seed | Median | Times ours |\n" + "| --- " * 5 + "|")
    for position, (env, race) in enumerate(tasks.items(), 1):
        groups = {name: runs for name in (OURS, *race.extras, *race.caps) if (runs := runs_of(env, name))}
        axes = figure.add_subplot(len(tasks), 1, position, title=f"{env}: median seconds to a return of {race.target}")
        for name, runs in groups.items():
            each = ", ".join(f"{'' if run['reached'] else '>'}{run['seconds']:.1f}" for run in runs)
            over, median = ">" * (sum(not run["reached"] for run in runs) > len(runs) / 2), median_seconds(runs)
            ratio = median / median_seconds(groups[OURS])
            print(f"| {env} | {name} | {each} | {over}{median:.1f} | {over * (name != OURS)}{ratio:.2f} |")
            if name != IMPORT:
                colour = "#BBBBBB" if name in race.caps else "#0072B2"
                bars = axes.barh(name, median, color=colour, hatch="//" * bool(over))
                axes.bar_label(bars, [f"{over}{median:.0f}"], padding=3)
        axes.invert_yaxis()
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(RESULTS.with_suffix(".png"), dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--python", type=Path, default=Path(".peers/bin/python"))
    parser.add_argument("--seeds", nargs="+", type=int, default=list(range(5)))
    parser.add_argument("--earlier", type=Path, help="a checkout of the last release")
    parser.add_argument("--report", action="store_true")
    options = parser.parse_args()
    if options.report:
        return report()
    for env in options.tasks:
        race = TASKS[env]
        extras = [extra for extra in race.extras if extra != EARLIER or options.earlier]
        for seed in options.seeds:
            for contender in (OURS, *extras, *race.caps):
                if seed not in {own["seed"] for own in runs_of(env, contender)}:
                    outcome = run(contender, env, seed, options.python, options.earlier)
                    measuring.append_result(RESULTS, {"env": env, "contender": contender, "seed": seed, **outcome})


if __name__ == "__main__":
    main()
