"""Trains on each seed in turn, and scores the best and the last policy on 100 fresh episodes.

python -m utils.benchmarks scores --seeds 0 1 2 ENV=Pendulum-v1 [NAME=VALUE ...]
"""

import argparse
import tempfile
import time
from pathlib import Path

from d4pg.config.params_file import parse_assignments
from d4pg.machine import available_cores
from utils.benchmarks import measuring


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="+", metavar="NAME=VALUE")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--output", type=Path, default=measuring.RESULTS / "scores.jsonl")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the runs")
    options = parser.parse_args()
    settings = parse_assignments(options.settings)
    with tempfile.TemporaryDirectory() as scratch:
        for seed in options.seeds:
            run_dir = Path(tempfile.mkdtemp(dir=options.keep or scratch)).resolve() / "run"
            started = time.monotonic()
            result = measuring.train(run_dir, **settings, RANDOM_SEED=seed)
            record = {"settings": settings, "seed": seed, "seconds": round(time.monotonic() - started, 1)}
            record |= {"cores": available_cores(), "env_steps": result["env_steps"]}
            for name in ("best", "last"):
                scores = measuring.evaluate(run_dir / "policies" / f"{name}.npz")
                record[name] = {key: round(scores[key], 2) for key in ("mean", "ci95", "info/score") if key in scores}
            measuring.append_result(options.output, record)


if __name__ == "__main__":
    main()
