"""Where the main process's time goes in a real run, and what REPRODUCIBLE costs.

python -m utils.benchmarks loop
"""

import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import d4pg
from d4pg.networks import startup

SETTINGS = {"ENV": "LunarLanderContinuous-v3", "MAX_ENV_STEPS": 40_000}
SETTLED = 8000  # steps, by which the warm-up and the compilation are over
SEEDS = (0, 1, 2)


def measure(**settings: Any) -> dict[str, float]:
    from d4pg.algorithms.d4pg.learner import D4PG
    from d4pg.runtime import processes

    spent: Counter[str] = Counter()
    marks: list[tuple[float, int, Counter]] = []
    learn_from, wait = D4PG.learn_from, processes.multiprocessing.connection.wait

    def timed(name: str, function: Any) -> Any:
        def call(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = function(*arguments)
            spent[name] += time.perf_counter() - started  # type: ignore[assignment]
            if name == "compiled" and arguments[0].replay_size() > SETTLED:
                marks.append((time.perf_counter(), arguments[0].replay_size(), spent.copy()))
            return result

        return call

    D4PG.learn_from = timed("compiled", learn_from)  # type: ignore[method-assign]
    processes.multiprocessing.connection.wait = timed("waiting", wait)
    with tempfile.TemporaryDirectory() as scratch:
        d4pg.train(**SETTINGS, **settings, RUN_DIR=Path(scratch, "run"))  # type: ignore[arg-type]
    D4PG.learn_from, processes.multiprocessing.connection.wait = learn_from, wait  # type: ignore[method-assign]
    (start, first_steps, before), (end, last_steps, after) = marks[0], marks[-1]
    shares = {name: (after[name] - before[name]) / (end - start) for name in ("compiled", "waiting")}
    other = 1 - sum(shares.values())
    return {"steps/s": (last_steps - first_steps) / (end - start), **shares, "everything else": other}


def main() -> None:
    startup.start(threads=1)
    variants = {
        "default": {},
        "2 agents": {"NUM_AGENTS": 2},
        "2 agents, REPRODUCIBLE": {"NUM_AGENTS": 2, "REPRODUCIBLE": True},
    }
    runs = [{name: measure(**settings, RANDOM_SEED=seed) for name, settings in variants.items()} for seed in SEEDS]
    for name in variants:
        for figure in runs[0][name]:
            values = [run[name][figure] for run in runs]
            print(f"{name}, {figure}: {statistics.median(values):.4g} (seeds: {', '.join(f'{v:.4g}' for v in values)})")


if __name__ == "__main__":
    main()
