"""How soon D4PG learns with one setting changed from a base. A run's figure is the mean of its learning curve.

python -m utils.benchmark_ablation [--tasks ...]      runs what is not yet in the file, on one core
python -m utils.benchmark_ablation --report           the table
"""

import argparse
import itertools
import statistics
import tempfile
from pathlib import Path
from typing import Any

import d4pg
from utils import measuring

RESULTS = measuring.RESULTS / "ablation.jsonl"
STEPS = {"MountainCarContinuous-v0": 24_000, "LunarLanderContinuous-v3": 48_000, "HalfCheetah-v5": 48_000}
SEEDS = (0, 1, 2)
EVALUATIONS, EPISODES = 6, 4
BASE: dict[str, Any] = {
    "N_STEP_RETURNS": 3,
    "N_STEP_WINDOW": None,
    "NOISE_END": 1,
    "WEIGHT_DECAY": 0,
    "CRITIC_ACTIVATION": "relu",
    "ACTOR_LAYER_NORM": False,
}
VARIANTS: dict[str, dict[str, Any]] = {
    "Base": {},
    "Uniform replay": {"PRIORITY_ALPHA": 0},
    "One-step returns": {"N_STEP_RETURNS": 1},
    "No layer normalisation": {"USE_LAYER_NORM": False},
    "No correlated noise": {"NOISE_CORRELATION": 0},
    "No saturation penalty": {"SATURATION_PENALTY": 0},
    "No averaged policy": {"AVERAGE_POLICY": False},
    "101 atoms": {"NUM_ATOMS": 101},
}


def learning_curve(env: str, seed: int, changes: dict[str, Any]) -> list[float]:
    settings = {"ENV": env, "RANDOM_SEED": seed, "MAX_ENV_STEPS": STEPS[env], "LAUNCHER": "inline", **BASE, **changes}
    settings |= {"EVAL_EVERY": STEPS[env] // EVALUATIONS, "NUM_EPS_EVAL": EPISODES}
    with tempfile.TemporaryDirectory() as scratch:
        result = d4pg.train(**settings, RUN_DIR=Path(scratch, "run"))
        return [round(row["mean_return"], 1) for row in measuring.evaluations(result.run_dir)]


def curves() -> dict[tuple[str, str, int], list[float]]:
    return {(run["env"], run["variant"], run["seed"]): run["curve"] for run in measuring.read_results(RESULTS)}


def report() -> None:
    measured = curves()
    print("| | " + " | ".join(f"{env}, {steps:,} steps" for env, steps in STEPS.items()) + " |")
    print("| --- " * (len(STEPS) + 1) + "|")
    for variant in VARIANTS:
        cells = []
        for env in STEPS:
            means = [statistics.mean(measured[env, variant, seed]) for seed in SEEDS]
            cells.append(f"**{round(statistics.mean(means))}** ({', '.join(str(round(mean)) for mean in means)})")
        print(f"| {variant} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--report", action="store_true")
    options = parser.parse_args()
    if options.report:
        return report()
    for env, variant, seed in itertools.product(options.tasks, VARIANTS, SEEDS):
        if (env, variant, seed) not in curves():
            curve = learning_curve(env, seed, VARIANTS[variant])
            measuring.append_result(RESULTS, {"env": env, "variant": variant, "seed": seed, "curve": curve})


if __name__ == "__main__":
    main()
