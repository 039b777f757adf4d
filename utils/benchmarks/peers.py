"""Seconds from launching the command until 10 noise-free episodes reach a target: ours, and other libraries'.

python3 -m venv .peers && .peers/bin/pip install torch==2.13.0 stable-baselines3 sb3-contrib sbx-rl Box2D pygame-ce
python -m utils.benchmarks peers [--tasks Pendulum-v1 ...] [--contenders d4pg ...]      runs what is not yet in the file
python -m utils.benchmarks peers --report                                               the table, and the plot
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from d4pg.config.settings import Settings
from utils.benchmarks import measuring

RESULTS = measuring.RESULTS / "time_to_target.jsonl"
PUBLISHED, OUR_SIZE = ("sbx-sac", "sbx-tqc", "sb3-ppo"), "sbx-sac-our-size"
# The target return, and for each peer how many times our time it may take before the question is settled.
TASKS: dict[str, tuple[float, dict[str, float]]] = {
    "Pendulum-v1": (-200, {**dict.fromkeys(PUBLISHED, 5), OUR_SIZE: 2.5}),
    "LunarLanderContinuous-v3": (200, {**dict.fromkeys(PUBLISHED, 7), OUR_SIZE: 3}),
    "BipedalWalker-v3": (300, {**dict.fromkeys(PUBLISHED, 10), OUR_SIZE: 3}),
    "LunarLander-v3": (200, {"sb3-ppo": 2}),
}
OUR_USUAL = {"N_STEP_RETURNS": 5, "ENV_STEPS_PER_UPDATE": 4, "TAU": 0.01}  # what suits that peer, where ours are found
CAP_MARGIN = 1.1


def ours_on(env: str) -> str:
    return "ppo" if env == "LunarLander-v3" else "d4pg"


def run_ours(env: str, seed: int) -> dict:
    """With the default settings, timed from outside until the score is in eval.csv."""
    with tempfile.TemporaryDirectory() as scratch:
        run_dir, target, started = Path(scratch, "run"), TASKS[env][0], time.monotonic()
        process = measuring.start_training(run_dir, ENV=env, ALGO=ours_on(env), RANDOM_SEED=seed, TARGET_RETURN=target)
        while True:
            time.sleep(0.1)
            over, rows = process.poll() is not None, measuring.evaluations(run_dir)
            if (good := [row for row in rows if row["mean_return"] >= target]) or over:
                seconds = round(time.monotonic() - started, 1)
                process.wait()
                return {"seconds": seconds, "reached": bool(good), "env_steps": (good or rows[-1:])[0]["env_steps"]}


def run_peer(python: Path, contender: str, env: str, seed: int, cap: float) -> dict:
    arguments = [contender, env, seed, TASKS[env][0], cap, json.dumps(vars(Settings()) | OUR_USUAL)]
    command = [str(python), str(Path(__file__).with_name("peer_run.py")), *map(str, arguments)]
    output = subprocess.check_output(command, env={**os.environ, "STARTED": str(time.time())}, text=True)
    return json.loads(output.splitlines()[-1])


def runs_of(env: str, contender: str) -> list[dict]:
    return [run for run in measuring.read_results(RESULTS) if (run["env"], run["contender"]) == (env, contender)]


def median_seconds(runs: list[dict]) -> float:
    return statistics.median(run["seconds"] for run in runs)


def report() -> None:
    from matplotlib.figure import Figure

    measured = [env for env in TASKS if runs_of(env, ours_on(env))]
    rows = [sum(bool(runs_of(env, name)) for name in (ours_on(env), *TASKS[env][1])) for env in measured]
    figure = Figure(figsize=(7.5, 0.27 * sum(rows) + 0.7 * len(rows)), layout="constrained")
    grid = figure.add_gridspec(len(rows), height_ratios=rows)
    print("| Task | Contender | Seconds, by seed | Median | Ours is faster by | Target |\n" + "| --- " * 6 + "|")
    for position, env in enumerate(measured):
        target, ratios = TASKS[env]
        groups = {name: runs for name in (ours_on(env), *ratios) if (runs := runs_of(env, name))}
        axes = figure.add_subplot(grid[position], title=f"{env}: median seconds to a return of {target}")
        for name, runs in groups.items():
            each = ", ".join(f"{'' if run['reached'] else '>'}{run['seconds']:.0f}" for run in runs)
            over = ">" * (sum(not run["reached"] for run in runs) > len(runs) / 2)
            median, ratio = median_seconds(runs), median_seconds(runs) / median_seconds(groups[ours_on(env)])
            verdict = (
                f"{over}{ratio:.1f}x | {ratios[name]:g}x{', missed' * (ratio < ratios[name])}"
                if name in ratios
                else " | "
            )
            print(f"| {env} | {name} | {each} | {over}{median:.0f} | {verdict} |")
            label = name if name in ratios else f"ours: {name}"
            bars = axes.barh(label, median, color="#BBBBBB" if name in ratios else "#0072B2", hatch="//" * bool(over))
            axes.bar_label(bars, [f"{over}{median:.0f}"], padding=3)
        axes.invert_yaxis()
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(RESULTS.with_suffix(".png"), dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--contenders", nargs="+")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--python", type=Path, default=Path(".peers/bin/python"))
    parser.add_argument("--report", action="store_true")
    options = parser.parse_args()
    if options.report:
        return report()
    for env in options.tasks:
        ratios = TASKS[env][1]
        for contender in (name for name in (ours_on(env), *ratios) if name in (options.contenders or [name])):
            for seed in sorted(set(options.seeds) - {run["seed"] for run in runs_of(env, contender)}):
                if contender in ratios:
                    cap = CAP_MARGIN * ratios[contender] * median_seconds(runs_of(env, ours_on(env)))
                    outcome = run_peer(options.python, contender, env, seed, cap)
                else:
                    outcome = run_ours(env, seed)
                measuring.append_result(RESULTS, {"env": env, "contender": contender, "seed": seed, **outcome})


if __name__ == "__main__":
    main()
