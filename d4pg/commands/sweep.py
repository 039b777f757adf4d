"""`d4pg sweep`: a grid of settings, each trained on several seeds and scored on fresh episodes."""

import ast
import contextlib
import hashlib
import io
import itertools
import json
import re
import subprocess
import sys
import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from d4pg.commands import evaluate
from d4pg.commands.plot import plot
from d4pg.config.params_file import parse_assignments
from d4pg.console import say
from d4pg.envs.naming import canonical_name
from d4pg.errors import Refusal, RunFailed
from d4pg.files import Json, write_json
from d4pg.machine import available_cores, available_memory
from d4pg.runs.finding import runs_root
from d4pg.runs.folder import RESULT, read_json
from d4pg.training.plan import as_json, make_plan

_MOST_RUNS = 1000
_BYTES_PER_RUN = 2e9
_OURS = ("RUN_DIR", "RESUME", "CKPT_FILE")
_SCORE, _LOG = "score.json", "train.log"
_SAVING_SECONDS = 60


@dataclass
class _Run:
    varied: Json
    seed: int
    folder: Path


class Sweep:
    def __init__(
        self,
        in_file: Json,
        params: str | None,
        assignments: list[str],
        vary: list[str],
        output: Path | None,
        episodes: int,
    ) -> None:
        self._in_file, self._params, self._assignments = in_file, params, assignments
        self._typed, self._episodes = parse_assignments(assignments), evaluate.seeds_for(episodes, 0)
        self._axes = dict(map(_axis, vary))
        if taken := [name for name in _OURS if name in self._typed | self._axes] + ["RANDOM_SEED"] * (
            "RANDOM_SEED" in self._axes
        ):
            raise Refusal(f"A sweep sets {taken[0]} itself. Remove it, and use --output or --seeds.")
        first = {name: values[0] for name, values in self._axes.items()}
        env_name = canonical_name((in_file | self._typed | first).get("ENV"))
        self.folder = (output or runs_root(env_name) / "sweep").expanduser().resolve()

    def run(self, seeds: int, jobs: int | None) -> list[Json]:
        """Runs that are there already are kept, and those that were cut short are resumed."""
        count = seeds * int(np.prod([len(values) for values in self._axes.values()], dtype=float))
        if not 0 < count <= _MOST_RUNS or (jobs is not None and jobs < 1):
            raise Refusal(f"This sweep has {count:,} runs. Give it from 1 to {_MOST_RUNS:,}, and --jobs of 1 or more.")
        grid = [
            self._runs(dict(zip(self._axes, values, strict=True)), seeds)
            for values in itertools.product(*self._axes.values())
        ]
        jobs = jobs or max(1, min(available_cores(), int(available_memory() / _BYTES_PER_RUN)))
        failed = self._train([run for runs in zip(*grid, strict=True) for run in runs], jobs)
        if failed:
            logs = "\n".join(f"  {run.folder / _LOG}" for run in failed[:5])
            last_words = "\n".join((failed[0].folder / _LOG).read_text(errors="replace").splitlines()[-3:])
            refused = not (failed[0].folder / RESULT).exists() and last_words.rpartition("\n")[2].startswith("Error: ")
            raise (Refusal if refused else RunFailed)(
                f"{len(failed)} of {count} runs failed. The same command will continue them. See:\n{logs}\n{last_words}"
            )
        results = []
        for runs in grid:
            scores = [read_json(run.folder / _SCORE)["mean"] for run in runs]
            found = {"scores": scores, "mean": float(np.mean(scores)), "ci95": evaluate.half_width(scores)}
            results.append({"settings": runs[0].varied, **found, "runs": [str(run.folder) for run in runs]})
        write_json(self.folder / "sweep.json", {"results": results})
        with contextlib.suppress(Refusal), contextlib.redirect_stdout(sys.stderr):
            plot([run.folder for runs in grid for run in runs], self.folder / "curves.png", "steps")
        return results

    def _runs(self, varied: Json, seeds: int) -> list[_Run]:
        """Their folders' names depend on every setting given, so that another experiment never lands in them."""
        given = {name: value for name, value in (self._in_file | self._typed | varied).items() if name not in _OURS}
        with contextlib.redirect_stderr(io.StringIO()):  # each run will give its own notices
            plan = make_plan(given)
        chosen = {name: value for name, value in as_json(plan.settings, plan.env_name).items() if name in given}
        digest = hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest()[:8]
        label = re.sub(r"[^\w.=-]+", "_", "_".join(f"{name}={value}" for name, value in varied.items()))[:60]
        first = plan.settings.RANDOM_SEED
        return [
            _Run(varied, seed, self.folder / f"{label or 'run'}-{digest}-seed{seed}")
            for seed in range(first, first + seeds)
        ]

    def _train(self, runs: list[_Run], jobs: int) -> list[_Run]:
        """Returns those that failed."""
        waiting = deque(run for run in runs if read_json(run.folder / _SCORE).get("episodes") != len(self._episodes))
        say(f"Sweeping {len(runs)} runs in {self.folder}, {jobs} at a time; {len(runs) - len(waiting)} are done.")
        running: list[tuple[_Run, subprocess.Popen]] = []
        failed = []
        try:
            while waiting or running:
                while waiting and len(running) < jobs:
                    running.append((run := waiting.popleft(), self._start(run)))
                time.sleep(0.1)
                for run, process in [own for own in running if own[1].poll() is not None]:
                    running.remove((run, process))
                    if process.returncode:
                        failed.append(run)
                    else:
                        self._score(run)
        finally:
            for _, process in running:
                process.terminate()  # which saves it
            for _, process in running:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_SAVING_SECONDS)
        return failed

    def _start(self, run: _Run) -> subprocess.Popen:
        own = {**run.varied, "RANDOM_SEED": run.seed, "RUN_DIR": str(run.folder), "RESUME": True}
        words = [*self._assignments, *(f"{name}={value!r}" for name, value in own.items())]
        command = [
            sys.executable,
            "-m",
            "d4pg",
            "train",
            *([f"--params={self._params}"] if self._params else []),
            *words,
        ]
        run.folder.mkdir(parents=True, exist_ok=True)
        with (run.folder / _LOG).open("a") as log:
            return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def _score(self, run: _Run) -> None:
        given = self._in_file | self._typed | run.varied
        (contender,) = evaluate.contenders(run.folder, None, {"ENV": given["ENV"], "NUM_AGENTS": 1}, given)
        scores = evaluate.compare([contender.play(self._episodes)], 0)
        write_json(run.folder / _SCORE, scores)
        say(f"{_label(run.varied)}, seed {run.seed}: {scores.mean:.6g}")


def _axis(text: str) -> tuple[str, list]:
    ((name, values),) = parse_assignments([text]).items()
    if isinstance(values, str):  # words without quotes, as in [PPO,A3C], or a folder's name
        with contextlib.suppress(ValueError, SyntaxError):
            values = ast.literal_eval(values)
    if isinstance(values, str) and re.fullmatch(r"\[[^\[\]]+\]", values.strip()):
        values = [parse_assignments([f"{name}={item.strip()}"])[name] for item in values.strip()[1:-1].split(",")]
    if not isinstance(values, list | tuple) or not values:
        raise Refusal(f"Cannot read --vary {text!r:.80}. Write a list, as in --vary 'TAU=[0.01,0.05]'.")
    return name, list({repr(value): value for value in values}.values())


def _label(varied: Json) -> str:
    return ", ".join(f"{name}={value}" for name, value in varied.items()) or "The settings given"


def in_words(results: list[Json]) -> str:
    """Best first."""
    rows = [("Settings", "Mean, with its 95% interval", "By seed")]
    for result in sorted(results, key=lambda own: -own["mean"]):
        rows.append(
            (
                _label(result["settings"]),
                evaluate.with_interval(result),
                ", ".join(f"{s:.5g}" for s in result["scores"]),
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
