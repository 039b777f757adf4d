"""What each part of D4PG's recipe is worth: twelve short tasks, with that part removed. It runs what its file lacks.

python -m utils.benchmarks ablation [REMOVAL ...] [--seeds 0 1 2]
python -m utils.benchmarks ablation --report
"""

import argparse
import itertools
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

import d4pg
from d4pg.files import Json
from utils.benchmarks import measuring

HERE = Path(__file__).resolve().parent
EVALUATIONS = 4


class Task(NamedTuple):
    env: str
    steps: int
    # Returns that score 0 and 1. Without them the return is a cost, and scores the lowest of any run over its own.
    poor_and_good: tuple[float, float] | None = None
    arguments: Json = {}  # noqa: RUF012


TASKS = {
    "pendulum": Task("Pendulum-v1", 8000, (-1400, -200)),
    "mountain-car": Task("MountainCarContinuous-v0", 30_000, (0, 94)),
    "acrobot": Task("Acrobot-v1", 25_000, (-500, -75)),
    "lander": Task("LunarLanderContinuous-v3", 40_000, (-200, 250)),
    "bipedal": Task("BipedalWalker-v3", 60_000, (-100, 300)),
    "hopper": Task("Hopper-v5", 60_000, (0, 3000)),
    "half-cheetah": Task("HalfCheetah-v5", 50_000, (0, 4500)),
    "reacher": Task("Reacher-v5", 30_000),
    "tanks": Task(f"{HERE}/linear_plants.py:Tanks", 40_000),
    "balance": Task(f"{HERE}/linear_plants.py:Balance", 30_000),
    "family": Task(f"{HERE}/family.py:FamilyPlant", 40_000, arguments={"number": 3}),
    "heater": Task(f"{HERE}/loop_plants.py:heater", 30_000),
}
REMOVALS: dict[str, Json] = {
    "nothing": {},
    "soap": {"OPTIMISER": "adam"},
    "quadratic-units": {"QUADRATIC_UNITS": 0},
    "n-step-share": {"N_STEP_RETURNS": 5},
    "rate-boost": {},  # which no setting turns off
    "smoothness": {"SMOOTHNESS": 0},
    "saturation-penalty": {"SATURATION_PENALTY": 0},
    "weight-decay": {"WEIGHT_DECAY": 0},
    "correlated-noise": {"NOISE_CORRELATION": 0},
    "priorities": {"PRIORITY_ALPHA": 0},
}


def run(removal: str, name: str, seed: int) -> Json:
    """In this process alone, so that its CPU time is the run's."""
    task, curve, started = TASKS[name], [], time.process_time()
    settings = {"ENV": task.env, "ENV_KWARGS": task.arguments, "MAX_ENV_STEPS": task.steps, **REMOVALS[removal]}
    settings |= {"EVAL_EVERY": task.steps // EVALUATIONS, "NUM_EPS_EVAL": 5, "LAUNCHER": "inline", "LOG_DIR": None}

    def note(row: Json) -> None:
        curve.append([round(time.process_time() - started, 1), float(f"{row['mean_return']:.4g}")])

    with tempfile.TemporaryDirectory() as scratch, mock.patch.dict(vars(_critics())) as constants:
        if removal == "rate-boost":
            constants["_BOOST"] = 0.0
        d4pg.train(**settings, RANDOM_SEED=seed, RUN_DIR=Path(scratch, "run"), on_evaluation=note)
    return {"removal": removal, "task": name, "seed": seed, "curve": curve}


def _critics() -> object:
    from d4pg.networks import startup

    startup.start(threads=1)
    from d4pg.algorithms import critics

    return critics


def report(path: Path) -> None:
    runs = measuring.read_results(path)

    def scores(run: Json) -> np.ndarray:
        returns = np.array(run["curve"])[:, 1]
        if bounds := TASKS[run["task"]].poor_and_good:
            return (returns - bounds[0]) / (bounds[1] - bounds[0])
        return max(value for other in runs if other["task"] == run["task"] for _, value in other["curve"]) / returns

    def mean_over_seeds(removal: str, task: str) -> tuple[np.ndarray, np.ndarray] | None:
        """The CPU seconds and the score at each evaluation."""
        own = [run for run in runs if (run["removal"], run["task"]) == (removal, task)]
        return (np.mean([run["curve"] for run in own], 0)[:, 0], np.mean(list(map(scores, own)), 0)) if own else None

    print("| Removed | Runs | Mean, by steps | Worst, by steps | Mean, by the clock | Worst, by the clock | CPU time |")
    print("| --- " * 7 + "|")
    for removal in list(REMOVALS)[1:]:
        by_steps, by_clock, times = {}, {}, []
        for task in TASKS:
            if (ours := mean_over_seeds("nothing", task)) and (theirs := mean_over_seeds(removal, task)):
                by_steps[task] = theirs[1].mean() - ours[1].mean()
                seconds = min(ours[0], theirs[0], key=max)  # the evaluations of whichever ended first
                by_clock[task] = np.interp(seconds, *theirs).mean() - np.interp(seconds, *ours).mean()
                times.append(theirs[0][-1] / ours[0][-1])
        if times:
            cells = [removal, str(sum(run["removal"] == removal for run in runs))]
            for effects in (by_steps, by_clock):
                worst = min(effects, key=effects.__getitem__)
                cells += [f"{statistics.mean(effects.values()):+.2f}", f"{effects[worst]:+.2f} ({worst})"]
            print(f"| {' | '.join(cells)} | {statistics.geometric_mean(times):.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("removals", nargs="*", metavar="REMOVAL", help=", ".join(REMOVALS))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--output", type=Path, default=measuring.RESULTS / "ablation.jsonl")
    parser.add_argument("--report", action="store_true")
    options = parser.parse_args()
    if not options.report:
        done = {(own["removal"], own["task"], own["seed"]) for own in measuring.read_results(options.output)}
        for job in itertools.product(options.removals or REMOVALS, options.tasks, options.seeds):
            if job not in done:
                measuring.append_result(options.output, run(*job))
    report(options.output)


if __name__ == "__main__":
    main()
