"""What a large replay costs: memory, updates per second, and checkpoints.

python -m utils.benchmarks replay
"""

import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import threadpoolctl

from d4pg.acting.jobs import Report
from d4pg.algorithms.builtin import algorithm
from d4pg.envs.source import EnvSource
from d4pg.files import write_archive
from d4pg.networks import startup
from d4pg.policy.preprocessing import Preprocessing
from d4pg.storage.checkpoints import BackgroundWriter
from d4pg.training.resolve import resolve
from utils.benchmarks.learner import random_report, seconds

ENV = "Pendulum-v1"
PIECE = 10_000


def full_learner(size: int) -> tuple[Any, Report]:
    """Also returns a report of the usual size, to go on adding."""
    settings = resolve({"REPLAY_MEM_SIZE": size}, ENV, stock=True)
    task = EnvSource.pack(ENV, ENV, {}).make(Preprocessing()).task
    learner, rows = algorithm("D4PG").make_learner(settings, task, {}), random_report(settings, task, PIECE).experience
    report = random_report(settings, task, learner.schedule.job_steps)
    assert learner.replay is not None
    learner.take(0, report)
    for _ in range(20):
        learner.update(learner.schedule.updates_per_call, 0)
    before = psutil.Process().memory_info().rss
    for _ in range(size // PIECE):
        learner.replay.add(0, rows)
    grown = psutil.Process().memory_info().rss - before
    print(f"{size:,} transitions: memory grew {grown / (size * rows.itemsize):.2f} times the arrays' size")
    return learner, report


def one_call(learner: Any, report: Report) -> None:
    learner.take(0, report)
    learner.update(learner.schedule.updates_per_call, 0)


def checkpoint_cost(learner: Any, report: Report, folder: Path) -> float:
    """How much longer 40 calls take when they start with a checkpoint."""
    writer = BackgroundWriter()
    plain = seconds(lambda: one_call(learner, report), 40) * 40
    started = time.perf_counter()
    state, arrays = learner.snapshot()
    writer.start(lambda: write_archive(folder / "checkpoint.npz", state, arrays))
    seconds(lambda: one_call(learner, report), 40)
    writer.finish()
    return time.perf_counter() - started - plain


def main() -> None:
    startup.start(threads=1)
    threadpoolctl.threadpool_limits(1, "blas")
    small, large = full_learner(1_000_000), full_learner(10_000_000)
    times = [(seconds(lambda: one_call(*small), 3), seconds(lambda: one_call(*large), 3)) for _ in range(40)]
    rates = [small[0].schedule.updates_per_call / statistics.median(column) for column in zip(*times, strict=True)]
    print(
        f"Updates a second: {rates[0]:.0f} at 1 million, {rates[1]:.0f} at 10 million ({rates[1] / rates[0] - 1:+.1%})"
    )
    with tempfile.TemporaryDirectory() as folder:
        cost = statistics.median(checkpoint_cost(*small, Path(folder)) for _ in range(9))
    interval = small[0].settings.SAVE_CKPT_STEP / rates[0]
    print(f"A checkpoint at 1 million costs {cost:.3f} s in each {interval:.0f} s: {cost / interval:.2%}")


if __name__ == "__main__":
    main()
