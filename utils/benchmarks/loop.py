"""Where the main process's time goes in a real run, and what REPRODUCIBLE costs.

python -m utils.benchmarks loop
"""

import multiprocessing.connection
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import d4pg

SETTINGS: dict[str, Any] = {"ENV": "LunarLanderContinuous-v3", "MAX_ENV_STEPS": 40_000}
SETTLED = 8000  # steps, by which the warm-up and the compilation are over
SEEDS = (0, 1, 2)


class Stopwatch(d4pg.Callback):
    """Adds up the seconds in the compiled update and in any function that is `timed`, and notes them at each call."""

    def __init__(self) -> None:
        self._spent: Counter[str] = Counter()
        self._marks: list[tuple[float, int, Counter[str]]] = []  # the clock, the steps, and the seconds spent

    def timed(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: object) -> Any:
            started = time.perf_counter()
            result = function(*arguments)
            self._spent[name] += time.perf_counter() - started  # type: ignore[assignment]
            return result

        return call

    def on_start(self, run: Any) -> None:
        run.learner._run_updates = self.timed("compiled", run.learner._run_updates)

    def on_update(self, run: Any) -> None:
        if run.env_steps > SETTLED:
            self._marks.append((time.perf_counter(), run.env_steps, self._spent.copy()))

    def figures(self) -> dict[str, float]:
        (start, first_steps, before), (end, last_steps, after) = self._marks[0], self._marks[-1]
        shares = {name: (after[name] - before[name]) / (end - start) for name in ("compiled", "waiting")}
        return {"steps/s": (last_steps - first_steps) / (end - start), **shares, "the rest": 1 - sum(shares.values())}


def measure(**settings: Any) -> dict[str, float]:
    stopwatch = Stopwatch()
    waiting = stopwatch.timed("waiting", multiprocessing.connection.wait)
    with tempfile.TemporaryDirectory() as scratch, mock.patch.object(multiprocessing.connection, "wait", waiting):
        d4pg.train(**SETTINGS | settings, CALLBACKS=[stopwatch], RUN_DIR=Path(scratch, "run"))
    return stopwatch.figures()


def main() -> None:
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
