"""What the benchmarks share: starting a run as a user would, and reading what it left."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from d4pg.files import Json
from d4pg.storage.folder import read_json
from d4pg.storage.tables import read_rows

RESULTS = Path(__file__).resolve().parents[2] / "docs" / "results"


def train_command(run_dir: Path, **settings: object) -> list[str]:
    """Run it in a folder with no params.py."""
    values = {**settings, "RUN_DIR": str(run_dir)}
    return [sys.executable, "-m", "d4pg", "train", *(f"{name}={value!r}" for name, value in values.items())]


def start_training(run_dir: Path, **settings: object) -> subprocess.Popen:
    with (run_dir.parent / f"{run_dir.name}.log").open("a") as log:
        return subprocess.Popen(train_command(run_dir, **settings), cwd=run_dir.parent, stderr=log)


def train(run_dir: Path, **settings: object) -> Json:
    """Returns result.json, with the "cpu_seconds" of all the run's processes."""
    _, status, usage = os.wait4(start_training(run_dir, **settings).pid, 0)
    if status:
        raise RuntimeError((run_dir.parent / f"{run_dir.name}.log").read_text())
    return read_json(run_dir / "result.json") | {"cpu_seconds": usage.ru_utime + usage.ru_stime}


def evaluate(policy: Path, episodes: int = 100, *arguments: str) -> Json:
    command = [sys.executable, "-m", "d4pg", "evaluate", str(policy), f"--episodes={episodes}", "--json", *arguments]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def evaluations(run_dir: Path) -> list[Json]:
    return list(read_rows(run_dir / "eval.csv")) if (run_dir / "eval.csv").exists() else []


def workers_of(main: psutil.Process) -> Iterator[psutil.Process]:
    """Oldest first: the agents in order and then the evaluator, until one is replaced."""
    for child in sorted(main.children(), key=lambda process: process.pid):
        try:
            if "spawn_main" in " ".join(child.cmdline()):
                yield child
        except psutil.Error:
            continue


def append_result(path: Path, record: Json) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        print(json.dumps(record), file=file)
    print(json.dumps(record), flush=True)


def read_results(path: Path) -> list[Json]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
