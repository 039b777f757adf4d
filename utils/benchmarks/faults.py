"""Kills workers and the main process at random moments of a LunarLander run, and checks that nothing is lost.

python -m utils.benchmarks faults [--main-kills 30] [--worker-kills 70]
"""

import argparse
import contextlib
import json
import random
import re
import tempfile
import time
from pathlib import Path

import psutil

from utils.benchmarks import measuring

INTERVAL = 1000  # updates between checkpoints
SETTINGS = {"ENV": "LunarLanderContinuous-v3", "RESUME": True, "SAVE_CKPT_STEP": INTERVAL, "NUM_AGENTS": 2}
SOLVED = 200
# A checkpoint is written while training goes on, so a kill during the write loses those few updates too.
DURING_A_WRITE = 200


def saved_updates(run_dir: Path) -> int:
    names = sorted(path.stem for path in (run_dir / "checkpoints").glob("ckpt_*.npz"))
    return int(names[-1].rpartition("_")[2]) if names else 0


def seen_updates(run_dir: Path) -> int:
    """The most that the run is known to have made."""
    numbered = [int(path.stem) for path in (run_dir / "policies").glob("[0-9]*.npz")]
    return max([0, *numbered, *(row["updates"] for row in measuring.evaluations(run_dir))])


def wait_until_training(log: Path, offset: int, main: psutil.Process, run_dir: Path) -> None:
    before = measuring.evaluations(run_dir)[-1:]
    while measuring.evaluations(run_dir)[-1:] == before:
        assert main.status() != psutil.STATUS_ZOMBIE, log.read_text()[offset:]
        time.sleep(0.05)


def one_life(run_dir: Path, worker_kills: int, rng: random.Random, in_start_up: bool) -> int:
    """Starts the run, kills some workers and then the main process. Returns the updates that were lost."""
    log = run_dir.with_suffix(".log")
    offset, saved = log.stat().st_size if log.exists() else 0, saved_updates(run_dir)
    process = measuring.start_training(run_dir, **SETTINGS, MAX_ENV_STEPS=10_000_000)
    main = psutil.Process(process.pid)
    if not in_start_up:
        wait_until_training(log, offset, main, run_dir)
        time.sleep(3)  # the first update compiles
    for _ in range(worker_kills):
        time.sleep(rng.uniform(0.2, 1.5))
        rng.choice(list(measuring.workers_of(main))).kill()
    time.sleep(rng.uniform(0, 6 if in_start_up else 3))
    assert process.poll() is None, log.read_text()[offset:]
    family = main.children(recursive=True)
    process.kill()
    process.wait()
    psutil.wait_procs(family, timeout=2)
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            assert member.status() == psutil.STATUS_ZOMBIE, f"{member} was left behind"
    assert in_start_up or not saved or re.search(rf"Resumed from .*_{saved}\.npz", log.read_text()[offset:])
    return max(0, seen_updates(run_dir) - saved_updates(run_dir))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--main-kills", type=int, default=30)
    parser.add_argument("--worker-kills", type=int, default=70)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    # Every fifth life ends during start-up. The others share the workers' deaths.
    lives = [life for life in range(options.main_kills) if life % 5 != 4]
    deaths = [lives[kill % len(lives)] for kill in range(options.worker_kills)]
    with tempfile.TemporaryDirectory() as scratch:
        run_dir = Path(scratch, "run")
        lost = [one_life(run_dir, deaths.count(life), rng, life not in lives) for life in range(options.main_kills)]
        steps = measuring.evaluations(run_dir)[-1]["env_steps"]
        result = measuring.train(run_dir, **SETTINGS, MAX_ENV_STEPS=steps + 50_000)
        logged = [row["env_steps"] for row in measuring.evaluations(run_dir)]
        score = measuring.evaluate(run_dir)["mean"]
        replaced = run_dir.with_suffix(".log").read_text().count("Replacing")
    print(
        json.dumps(
            {"most_updates_lost": max(lost), "interval": INTERVAL, "replaced": replaced, "score": score, **result}
        )
    )
    assert max(lost) <= INTERVAL + DURING_A_WRITE and logged == sorted(set(logged)) and score >= SOLVED


if __name__ == "__main__":
    main()
