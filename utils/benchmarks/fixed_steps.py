"""Seconds for a fixed number of steps, from launch to exit, in turns with another checkout of d4pg.

python -m utils.benchmarks fixed_steps CHECKOUT [--seeds 0 1]
"""

import argparse
import itertools
import os
import tempfile
import time
from pathlib import Path
from unittest import mock

from d4pg.files import Json
from utils.benchmarks import measuring

STEPS = {"BipedalWalker-v3": 60_000, "dm_control/cheetah-run-v0": 100_000}


def run(checkout: Path, env: str, seed: int, steps: int) -> Json:
    with tempfile.TemporaryDirectory() as scratch, mock.patch.dict(os.environ, PYTHONPATH=str(checkout.resolve())):
        started = time.monotonic()
        result = measuring.train(Path(scratch, "run"), ENV=env, MAX_ENV_STEPS=steps, RANDOM_SEED=seed)
        return {"seconds": round(time.monotonic() - started, 1), "best_return": round(result["best_return"], 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("earlier", type=Path, metavar="CHECKOUT")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--output", type=Path, default=measuring.RESULTS / "fixed_steps.jsonl")
    options = parser.parse_args()
    checkouts = {"this": Path(__file__).parents[2], "earlier": options.earlier}
    for env, steps in STEPS.items():
        for checkout in checkouts.values():
            run(checkout, env, 0, 4500)  # which fills the cache of compiled code
        for seed, (name, checkout) in itertools.product(options.seeds, checkouts.items()):
            record = {"env": env, "steps": steps, "checkout": name, "seed": seed}
            measuring.append_result(options.output, record | run(checkout, env, seed, steps))


if __name__ == "__main__":
    main()
