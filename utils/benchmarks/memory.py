"""The memory of a run's processes, once its replay is full.

python -m utils.benchmarks memory [--minutes 30]
"""

import argparse
import tempfile
import time
from pathlib import Path

import psutil

from utils.benchmarks import measuring

REPLAY = 200_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    seconds = 60 * parser.parse_args().minutes
    with tempfile.TemporaryDirectory() as scratch:
        run_dir, samples = Path(scratch, "run"), []
        process = measuring.start_training(run_dir, ENV="Pendulum-v1", REPLAY_MEM_SIZE=REPLAY, MAX_SECONDS=seconds)
        main_process, end = psutil.Process(process.pid), time.monotonic() + seconds - 5
        while time.monotonic() < end:
            if any(row["env_steps"] > REPLAY for row in measuring.evaluations(run_dir)):
                family = [main_process, *measuring.workers_of(main_process)]
                samples.append([member.memory_info().rss / 1e6 for member in family])
            time.sleep(min(10, max(0, end - time.monotonic())))
        assert process.wait() == 0
        steps = measuring.evaluations(run_dir)[-1]["env_steps"]
    totals = [sum(sample) for sample in samples]
    print(f"{steps:,} steps. At the end, in MB: main {samples[-1][0]:.0f}, agent {samples[-1][1]:.0f}")
    print(f"All processes, over {len(totals)} samples with the replay full: first {totals[0]:.0f} MB, ", end="")
    print(f"last {totals[-1]:.0f}, highest {max(totals):.0f} (+{max(totals) / totals[0] - 1:.1%})")


if __name__ == "__main__":
    main()
