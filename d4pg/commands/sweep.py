"""A grid of settings, each trained on several seeds and scored on fresh episodes."""

import ast
import contextlib
import hashlib
import io
import itertools
import json
import math
import multiprocessing
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections import deque
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path

import numpy as np

import d4pg
from d4pg.commands.evaluate import evaluate, seeds_for
from d4pg.commands.plot import SWEEP_RUNS, plot
from d4pg.commands.sweep_sources import Sources, code_in, file_digest, files_of_head_start, files_of_simulator
from d4pg.commands.train import launch
from d4pg.config.params_file import parse_assignments
from d4pg.console import notice, say
from d4pg.control.signoff.scores import half_width
from d4pg.control.signoff.summary import TextTable, percent, with_interval
from d4pg.envs.naming import canonical_name, folder_name, modules_of, name_of_callable, spec_of
from d4pg.envs.simulator import UNDECLARED_LIMIT
from d4pg.errors import Refusal, RunFailed
from d4pg.files import Json, lost_in_json, to_json, user_path, write_json
from d4pg.machine import available_cores, available_memory
from d4pg.networks import code_cache, startup
from d4pg.pickling import Pickled
from d4pg.policy.stored import policy_file
from d4pg.redaction import redact_settings
from d4pg.storage.folder import POLICIES, RESULT, read_json, refuse_if_held, runs_root
from d4pg.training.outcome import short_path
from d4pg.training.plan import Plan, as_json, make_plan
from d4pg.training.workers import evaluation_kwargs

_MOST_RUNS = 1000
_BYTES_PER_RUN = 2e9
_SET_BY_THE_SWEEP = ("RUN_DIR", "RESUME", "CKPT_FILE")
# Shares of episodes that outweigh any return, gravest first.
_FAULTS = {"violated": "Break a limit", "non_finite": "Blow up", "tripped": "Trip"}
_SAVING_SECONDS = 60  # that a run may take to save itself, once it is told to stop
_REFUSED = 2  # an exit status
_SCORE = "score.json"


@dataclass(frozen=True)
class SweepRun:
    """One combination of settings with one seed, which is trained and scored in a process of its own."""

    varied: Json  # its values of the settings that the sweep varies
    seed: int
    folder: Path
    packed: Pickled  # its settings and ENV's registration, so that it need not read a params file that may be edited
    sources: Sources
    policy: str  # which is scored: "best" or "last"
    episodes: int
    length: int | None  # of those episodes, in simulator steps, if the runs' own limits differ

    @property
    def log(self) -> Path:
        return self.folder / "train.log"

    def scores(self) -> Json:
        """The fields of `evaluate`. It is empty unless its present policy has been scored as is wanted now."""
        scores = read_json(self.folder / _SCORE)
        return scores if scores and self._scoring().items() <= scores.items() else {}

    def start(self, group: str) -> BaseProcess:
        """Trains it, or resumes it, and scores it. `group` is the sweep's name in TRACKER."""
        self.folder.mkdir(parents=True, exist_ok=True)
        self.log.touch()
        process = multiprocessing.get_context("spawn").Process(target=self._main, args=(group,))
        process.start()
        return process

    def _policy_file(self) -> Path:
        return self.folder / POLICIES / "last.npz" if self.policy == "last" else policy_file(self.folder)

    def _scoring(self) -> Json:
        digest = None
        with contextlib.suppress(Refusal):
            digest = file_digest(self._policy_file())
        return {"policy": digest, "episodes": self.episodes, "length": self.length}

    def _main(self, group: str) -> None:
        """The process's main function. It writes score.json, and exits with 0, 1 or _REFUSED."""
        with self.log.open("a") as log:
            for descriptor in (1, 2):
                os.dup2(log.fileno(), descriptor)
        threading.Thread(target=_stop_when_the_sweep_dies, daemon=True).start()
        status = 1
        try:
            scores = self._train_and_score(group)
            if not self.sources.changed():  # otherwise the sweep stops, and says why
                write_json(self.folder / _SCORE, scores | self._scoring())
                status = 0
        except (Refusal, RunFailed) as error:
            print(f"Error: {error}", file=sys.stderr)
            status = _REFUSED if isinstance(error, Refusal) else 1
        except Exception:
            traceback.print_exc()
        finally:
            # Unloading TensorFlow would take a second, and a thread of the user's might never end.
            code_cache.close()
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)

    def _train_and_score(self, group: str) -> Json:
        given, registration = self.packed.open()
        if registration is not None:
            import gymnasium

            gymnasium.registry[registration.id] = registration
        _wait_until_free(self.folder)
        own = {"RANDOM_SEED": self.seed, "RUN_DIR": self.folder, "RESUME": True}
        launch(given | own, time.monotonic(), hide=startup.OPTIONAL_IMPORTS, group=group)
        s = make_plan(given).settings
        corrected = s.CONTROLLER if s.RESIDUAL is not None and s.CONTROLLER != "pi" else None
        length = self.length and math.ceil(self.length / s.ACTION_REPEAT)
        plant: Json = {"ENV": s.ENV, "ENV_KWARGS": evaluation_kwargs(s), "MAX_EP_LENGTH": length}
        return evaluate(self._policy_file(), self.episodes, CONTROLLER=corrected, NUM_AGENTS=1, **plant)


def _stop_when_the_sweep_dies() -> None:
    """Waits for the sweep's process to end, even by SIGKILL, and then has the run save itself and stop."""
    sweep = multiprocessing.parent_process()
    assert sweep is not None
    sweep.join()
    os.kill(os.getpid(), signal.SIGTERM)


def _wait_until_free(folder: Path) -> None:
    """The run of a sweep that has just been killed may still be saving itself."""
    deadline = time.monotonic() + _SAVING_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(Refusal):
            return refuse_if_held(folder)
        time.sleep(0.2)


class Sweep:
    """Its settings, and the files that they name, are fixed when `run` starts."""

    def __init__(
        self, in_file: Json, typed: Json, vary: list[str], output: Path | None, episodes: int, policy: str = "best"
    ) -> None:
        """`in_file` and `typed` are the params file's settings and the command line's. `vary` holds NAME=[A,B]s."""
        self._episodes = len(seeds_for(episodes, 0))
        self._policy = policy
        self._axes = dict(map(_axis, vary))
        if len(self._axes) < len(vary):
            raise Refusal("--vary names the same setting twice. Give its values in one list.")
        taken = [name for name in _SET_BY_THE_SWEEP if name in typed]
        taken += [name for name in (*_SET_BY_THE_SWEEP, "RANDOM_SEED") if name in self._axes]
        if taken:
            raise Refusal(f"A sweep sets {taken[0]} itself. Remove it, and use --output or --seeds.")
        self._given = {name: value for name, value in (in_file | typed).items() if name not in _SET_BY_THE_SWEEP}
        env_name = canonical_name(self._axes["ENV"][0] if "ENV" in self._axes else self._given.get("ENV"))
        self.folder = user_path(output or runs_root(env_name) / "sweep").resolve()
        self._group = f"{folder_name(env_name)}-{self.folder.name}-{_digest(str(self.folder))[:4]}"
        self._simulator_files: dict[str, list[Path]] = {}  # so that each simulator is tried only once

    def run(self, seeds: int, jobs: int | None) -> list[Json]:
        """Returns a row for each combination. Finished runs are reused, and those that were cut short are resumed."""
        count = seeds * math.prod(map(len, self._axes.values()))
        if not 0 < count <= _MOST_RUNS or (jobs is not None and jobs < 1):
            raise Refusal(f"This sweep has {count:,} runs. Give it from 1 to {_MOST_RUNS:,}, and --jobs of 1 or more.")
        combinations = [dict(zip(self._axes, row, strict=True)) for row in itertools.product(*self._axes.values())]
        with contextlib.redirect_stderr(io.StringIO()):  # each run will give its own notices
            plans = [make_plan(self._given | varied) for varied in combinations]
        length = _common_length(plans)
        grid = [self._runs(varied, plan, seeds, length) for varied, plan in zip(combinations, plans, strict=True)]
        runs = [run for same_seed in zip(*grid, strict=True) for run in same_seed]
        self._record(runs)
        self._train(runs, jobs or max(1, min(available_cores(), int(available_memory() / _BYTES_PER_RUN))))
        results = [_result(same_settings) for same_settings in grid]
        write_json(self.folder / "sweep.json", {"score": self._policy, "results": results})
        with contextlib.suppress(Refusal), contextlib.redirect_stdout(sys.stderr):
            plot([str(run.folder) for run in runs], self.folder / "curves.png")
        return results

    def _runs(self, varied: Json, plan: Plan, seeds: int, length: int | None) -> list[SweepRun]:
        """One for each seed. Its folder's name holds a digest of all that it is made from, so no other reuses it."""
        given = self._given | varied
        described = _describe(plan, given)
        simulator = [described.get(name) for name in ("ENV", "ENV_KWARGS", "EVAL_ENV_KWARGS")]
        key = repr([simulator, code_in(plan.settings)])
        if key not in self._simulator_files:
            self._simulator_files[key] = files_of_simulator(plan)
        sources = Sources(self._simulator_files[key] + files_of_head_start(plan))
        registration = None if callable(given["ENV"]) else spec_of(plan.env_name)
        packed = Pickled.of((given, registration), "A setting", modules_of(plan.env_name, registration))
        # A params file may change a constant in the simulator's module, which that module's file does not show.
        constants = sorted(repr(change) for module in packed.modules for change in module.changed_constants.items())
        digest = _digest([d4pg.__version__, described, list(sources.digests.values()), *constants])
        shown = redact_settings(varied | {"SHARED_KWARGS": plan.settings.SHARED_KWARGS})  # trackers show it
        label = re.sub(r"[^\w.=-]+", "_", "_".join(f"{name}={shown[name]}" for name in varied))[:60] or "run"
        first = plan.settings.RANDOM_SEED
        folders = {seed: self.folder / f"{label}-{digest}-seed{seed}" for seed in range(first, first + seeds)}
        return [
            SweepRun(varied, seed, folder, packed, sources, self._policy, self._episodes, length)
            for seed, folder in folders.items()
        ]

    def _record(self, runs: list[SweepRun]) -> None:
        """Stores the runs' names and their files' digests, and says which files have changed since the last sweep."""
        now = {str(path): digest for run in runs for path, digest in run.sources.digests.items()}
        before = read_json(self.folder / SWEEP_RUNS).get("sources", {})
        if changed := [Path(name) for name in now if before.get(name, now[name]) != now[name]]:
            notice(f"Since the last sweep here, {_some_of(changed)} changed. Runs of other versions are not used.")
        write_json(self.folder / SWEEP_RUNS, {"runs": [run.folder.name for run in runs], "sources": now})

    def _train(self, runs: list[SweepRun], jobs: int) -> None:
        """Trains the runs that have no score, `jobs` at a time. Raises at the end if any failed."""
        waiting = deque(run for run in runs if not run.scores())
        say(f"Sweeping {len(runs)} runs in {self.folder}, {jobs} at a time; {len(runs) - len(waiting)} are done.")
        running: dict[BaseProcess, SweepRun] = {}
        failed: list[tuple[SweepRun, int | None]] = []  # with its exit status
        try:
            while waiting or running:
                while waiting and len(running) < jobs:
                    _stop_if_changed(run := waiting.popleft())
                    running[run.start(self._group)] = run
                time.sleep(0.1)
                for process, run in list(running.items()):
                    ended = not process.is_alive()
                    _stop_if_changed(run)
                    if ended and process.exitcode:
                        failed.append((running.pop(process), process.exitcode))
                    elif ended:
                        say(f"{_label(run.varied)}, seed {run.seed}: {running.pop(process).scores()['mean']:.6g}")
        finally:
            for process in running:
                process.terminate()  # which saves the run
            for process in running:
                process.join(_SAVING_SECONDS)
                process.kill()
        if failed:
            raise _failure(failed, len(runs))


def _common_length(plans: list[Plan]) -> int | None:
    """The longest of the runs' limits on an episode, in simulator steps, if they differ. Shorter ones cost less."""
    lengths = {(plan.settings.MAX_EP_LENGTH or UNDECLARED_LIMIT) * plan.settings.ACTION_REPEAT for plan in plans}
    return max(lengths) if len(lengths) > 1 else None


def _stop_if_changed(run: SweepRun) -> None:
    if changed := run.sources.changed():
        raise Refusal(
            f"{_some_of(changed)} changed during the sweep, so it has stopped rather than mix two "
            "versions. The same command continues it once the change is undone, and otherwise starts new runs."
        )


def _some_of(files: list[Path]) -> str:
    """The first three by name, since an upgraded package may change hundreds."""
    return ", ".join(map(short_path, files[:3])) + (f" and {len(files) - 3} more files" if len(files) > 3 else "")


def _failure(failed: list[tuple[SweepRun, int | None]], count: int) -> Exception:
    first, status = failed[0]
    logs = "\n".join(f"  {run.log}" for run, _ in failed[:5])
    last_lines = "\n".join(first.log.read_text(errors="replace").splitlines()[-3:])
    kind = Refusal if status == _REFUSED and not (first.folder / RESULT).exists() else RunFailed
    return kind(
        f"{len(failed)} of {count} runs failed. The same command will continue them. See:\n{logs}\n{last_lines}"
    )


def _result(runs: list[SweepRun]) -> Json:
    """The row of one combination of settings, over its seeds."""
    by_seed = [run.scores() for run in runs]
    returns = [scores["mean"] for scores in by_seed]
    summary = {"scores": returns, "mean": float(np.mean(returns)), "ci95": half_width(returns)}
    summary |= {fault: float(np.mean([scores.get(fault, 0) for scores in by_seed])) for fault in _FAULTS}
    return {"settings": runs[0].varied, **summary, "runs": [str(run.folder) for run in runs]}


def _describe(plan: Plan, given: Json) -> Json:
    """The settings that were given and ENV's registration, as JSON. An object counts by a digest of its pickle."""
    described = {name: value for name, value in as_json(plan.settings, plan.env_name).items() if name in given}
    if not callable(given["ENV"]) and (registration := spec_of(plan.env_name)):
        entry_point = registration.entry_point
        made_by = name_of_callable(entry_point) if callable(entry_point) else entry_point
        given = given | {"registration": [made_by, registration.kwargs, registration.max_episode_steps]}
        described["registration"] = to_json(given["registration"])
    for name in described:
        if lost_in_json(given[name]):
            described[name] = [described[name], hashlib.sha256(Pickled.of(given[name], name).forms[0]).hexdigest()]
    return described


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def _axis(text: str) -> tuple[str, list]:
    """A setting's name and its distinct values, from NAME=[A,B]."""
    ((name, values),) = parse_assignments([text]).items()
    if isinstance(values, str):  # a setting that names a folder is left as text
        with contextlib.suppress(ValueError, SyntaxError):
            values = ast.literal_eval(values)
    if isinstance(values, str) and re.fullmatch(r"\[[^\[\]]+\]", values.strip()):  # words without quotes: [PPO,A3C]
        values = [parse_assignments([f"{name}={item.strip()}"])[name] for item in values.strip()[1:-1].split(",")]
    if not isinstance(values, list | tuple) or not values:
        raise Refusal(f"Cannot read --vary {text!r:.80}. Write a list, as in --vary 'TAU=[0.01,0.05]'.")
    return name, list({repr(value): value for value in values}.values())


def _label(varied: Json) -> str:
    return ", ".join(f"{name}={value}" for name, value in varied.items()) or "The settings given"


def in_words(results: list[Json]) -> str:
    """The results as a table. On each task, those with the fewest faults come first, and then the highest return."""
    faults = [fault for fault in _FAULTS if any(result[fault] for result in results)]
    table = TextTable(["Settings", "Mean, with its 95% interval", *(_FAULTS[fault] for fault in faults), "By seed"], [])

    def rank(result: Json) -> list:
        return [str(result["settings"].get("ENV")), *(result[fault] for fault in faults), -result["mean"]]

    for result in sorted(results, key=rank):
        by_seed = ", ".join(f"{score:.5g}" for score in result["scores"])
        shares = [percent(result[fault]) for fault in faults]
        table.rows.append([_label(result["settings"]), with_interval(result), *shares, by_seed])
    return str(table)
