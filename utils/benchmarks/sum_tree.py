"""Sampling and updating priorities at a million entries, beside cpprb. Needs `pip install cpprb`.

python -m utils.benchmarks sum_tree
"""

import statistics

import numpy as np
import threadpoolctl

from d4pg.replay.buffer import Layout, Replay
from utils.benchmarks.learner import seconds

SIZE, BATCH = 1_000_000, 256


def main() -> None:
    import cpprb

    threadpoolctl.threadpool_limits(1, "blas")
    rng, row_type = np.random.default_rng(0), np.dtype([("rewards", np.float32)])
    ours, theirs = Replay(Layout(row_type), SIZE, alpha=0.6), cpprb.PrioritizedReplayBuffer(SIZE, {"rewards": {}})
    ours.add(0, np.zeros(SIZE, row_type))
    theirs.add(rewards=np.zeros(SIZE))

    def our_round(batches: int, errors: np.ndarray) -> None:
        indices, _ = ours.sample(batches, BATCH, 0.4, rng)
        ours.rows(indices)
        ours.prioritise(indices, errors)

    def their_round(batches: int, errors: np.ndarray) -> None:
        theirs.update_priorities(theirs.sample(batches * BATCH, 0.4)["indexes"], errors)

    for batches in (1, 32):
        errors = rng.random(batches * BATCH, np.float32)
        rounds = [[seconds(lambda: run(batches, errors), 20) for run in (our_round, their_round)] for _ in range(30)]  # noqa: B023
        mine, other = (statistics.median(column) * 1e6 / batches for column in zip(*rounds, strict=True))
        print(f"{batches} at a time, microseconds per batch of {BATCH}: ours {mine:.0f}, cpprb {other:.0f}")


if __name__ == "__main__":
    main()
