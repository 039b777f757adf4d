"""A grid of settings, each trained on several seeds and scored on fresh episodes."""

import ast
import contextlib
import hashlib
import io
import itertools
import json
import math
import re
import sys
import time
from collections import deque
from multiprocessing.process import BaseProcess
from pathlib import Path

import numpy as np

import d4pg
from d4pg.commands.evaluate import seeds_for
from d4pg.commands.plot import plot
from d4pg.commands.sweep.sources import Sources, files_of_head_start, files_of_simulator
from d4pg.commands.sweep.trial import REFUSED, SAVING_SECONDS, Scoring, Trial, pack_settings
from d4pg.config.params_file import parse_assignments
from d4pg.console import notice, say
from d4pg.control.signoff.scores import half_width
from d4pg.control.signoff.tables import Table, percent, with_interval
from d4pg.envs.naming import canonical_name, folder_name, name_of_callable, spec_of
from d4pg.envs.simulator import UNDECLARED_LIMIT
from d4pg.errors import Refusal, RunFailed
from d4pg.files import Json, lost_in_json, to_json, user_path, write_json
from d4pg.machine import available_cores, available_memory
from d4pg.redaction import redact
from d4pg.storage.folder import RESULT, read_json, runs_root
from d4pg.training.outcome import short_path
from d4pg.training.plan import Plan, as_json, make_plan
from d4pg.training.resuming import CODE_SETTINGS
from d4pg.user_code import Parcel

_MOST_RUNS = 1000
_BYTES_PER_RUN = 2e9
_SET_BY_THE_SWEEP = ("RUN_DIR", "RESUME", "CKPT_FILE")
_SIMULATOR_SETTINGS = ("ENV", "ENV_KWARGS", "EVAL_ENV_KWARGS", *CODE_SETTINGS)  # these decide which files it reads
# Shares of episodes that outweigh any return, gravest first.
_FAULTS = {"violated": "Break a limit", "non_finite": "Blow up", "tripped": "Trip"}
_SOURCES, _REGISTRATION = "sources.json", "registration"


class Sweep:
    """Its settings, and the files that they name, are fixed when `run` starts."""

    def __init__(self, in_file: Json, typed: Json, vary: list[str], output: Path | None, episodes: int) -> None:
        """`in_file` and `typed` are the params file's settings and the command line's. `vary` holds NAME=[A,B]s."""
        self._episodes = len(seeds_for(episodes, 0))
        self._axes = dict(map(_axis, vary))
        taken = [name for name in _SET_BY_THE_SWEEP if name in typed]
        taken += [name for name in (*_SET_BY_THE_SWEEP, "RANDOM_SEED") if name in self._axes]
        if taken:
            raise Refusal(f"A sweep sets {taken[0]} itself. Remove it, and use --output or --seeds.")
        self._given = {name: value for name, value in (in_file | typed).items() if name not in _SET_BY_THE_SWEEP}
        env_name = canonical_name(self._axes["ENV"][0] if "ENV" in self._axes else self._given.get("ENV"))
        self.folder = user_path(output or runs_root(env_name) / "sweep").resolve()
        self._group = f"{folder_name(env_name)}-{self.folder.name}-{_digest(str(self.folder))[:4]}"
        self._simulator_files: dict[str, list[Path]] = {}  # by the digest of the simulator's settings

    def run(self, seeds: int, jobs: int | None) -> list[Json]:
        """Returns a row for each combination. Finished runs are reused, and those that were cut short are resumed."""
        count = seeds * math.prod(map(len, self._axes.values()))
        if not 0 < count <= _MOST_RUNS or (jobs is not None and jobs < 1):
            raise Refusal(f"This sweep has {count:,} runs. Give it from 1 to {_MOST_RUNS:,}, and --jobs of 1 or more.")
        combinations = [dict(zip(self._axes, row, strict=True)) for row in itertools.product(*self._axes.values())]
        with contextlib.redirect_stderr(io.StringIO()):  # each run will give its own notices
            plans = [make_plan(self._given | varied) for varied in combinations]
        scoring = Scoring(self._episodes, _common_length(plans))
        grid = [self._trials(varied, plan, seeds, scoring) for varied, plan in zip(combinations, plans, strict=True)]
        trials = [trial for same_seed in zip(*grid, strict=True) for trial in same_seed]
        self._record_sources(trials)
        self._train(trials, jobs or max(1, min(available_cores(), int(available_memory() / _BYTES_PER_RUN))))
        results = [_result(same_settings) for same_settings in grid]
        write_json(self.folder / "sweep.json", {"results": results})
        with contextlib.suppress(Refusal), contextlib.redirect_stdout(sys.stderr):
            plot([trial.folder for row in grid for trial in row], self.folder / "curves.png", "steps")
        return results

    def _trials(self, varied: Json, plan: Plan, seeds: int, scoring: Scoring) -> list[Trial]:
        """One for each seed. Its folder's name holds a digest of all that it is made from, so no other reuses it."""
        given = self._given | varied
        described = _describe(plan, given)
        simulator = _digest([described.get(name) for name in _SIMULATOR_SETTINGS])
        if simulator not in self._simulator_files:
            self._simulator_files[simulator] = files_of_simulator(plan)
        sources = Sources(self._simulator_files[simulator] + files_of_head_start(plan))
        digest = _digest([d4pg.__version__, described, list(sources.digests.values())])
        label = re.sub(r"[^\w.=-]+", "_", "_".join(f"{name}={value}" for name, value in redact(varied).items()))
        name, parcel = f"{label[:60] or 'run'}-{digest}", pack_settings(given, plan.env_name)
        first = plan.settings.RANDOM_SEED
        return [
            Trial(varied, seed, self.folder / f"{name}-seed{seed}", parcel, sources, scoring)
            for seed in range(first, first + seeds)
        ]

    def _record_sources(self, trials: list[Trial]) -> None:
        """Tells the user which files have changed since the last sweep in this folder, and stores their digests."""
        now = {str(path): digest for trial in trials for path, digest in trial.sources.digests.items()}
        before = read_json(self.folder / _SOURCES)
        if changed := [Path(name) for name in now if before.get(name, now[name]) != now[name]]:
            notice(f"Since the last sweep here, {_some_of(changed)} changed. Runs of other versions are not used.")
        write_json(self.folder / _SOURCES, now)

    def _train(self, trials: list[Trial], jobs: int) -> None:
        """Runs the trials that have no score, `jobs` at a time. Raises at the end if any failed."""
        waiting = deque(trial for trial in trials if not trial.scores())
        say(f"Sweeping {len(trials)} runs in {self.folder}, {jobs} at a time; {len(trials) - len(waiting)} are done.")
        running: dict[BaseProcess, Trial] = {}
        failed: list[tuple[Trial, int | None]] = []  # with its exit status
        try:
            while waiting or running:
                while waiting and len(running) < jobs:
                    _stop_if_changed(trial := waiting.popleft())
                    running[trial.start(self._group)] = trial
                time.sleep(0.1)
                for process, trial in list(running.items()):
                    ended = not process.is_alive()
                    _stop_if_changed(trial)
                    if ended and process.exitcode:
                        failed.append((running.pop(process), process.exitcode))
                    elif ended:
                        say(f"{_label(trial.varied)}, seed {trial.seed}: {running.pop(process).scores()['mean']:.6g}")
        finally:
            for process in running:
                process.terminate()  # which saves the run
            for process in running:
                process.join(SAVING_SECONDS)
                process.kill()
        if failed:
            raise _failure(failed, len(trials))


def _common_length(plans: list[Plan]) -> int | None:
    """The longest of the runs' limits on an episode, in simulator steps, if they differ. Shorter ones cost less."""
    lengths = {(plan.settings.MAX_EP_LENGTH or UNDECLARED_LIMIT) * plan.settings.ACTION_REPEAT for plan in plans}
    return max(lengths) if len(lengths) > 1 else None


def _stop_if_changed(trial: Trial) -> None:
    if changed := trial.sources.changed():
        raise Refusal(
            f"{_some_of(changed)} changed during the sweep, so it has stopped rather than mix two "
            "versions. The same command continues it once the change is undone, and otherwise starts new runs."
        )


def _some_of(files: list[Path]) -> str:
    """The first three by name, since an upgraded package may change hundreds."""
    return ", ".join(map(short_path, files[:3])) + (f" and {len(files) - 3} more files" if len(files) > 3 else "")


def _failure(failed: list[tuple[Trial, int | None]], count: int) -> Exception:
    first, status = failed[0]
    logs = "\n".join(f"  {trial.log}" for trial, _ in failed[:5])
    last_lines = "\n".join(first.log.read_text(errors="replace").splitlines()[-3:])
    kind = Refusal if status == REFUSED and not (first.folder / RESULT).exists() else RunFailed
    return kind(
        f"{len(failed)} of {count} runs failed. The same command will continue them. See:\n{logs}\n{last_lines}"
    )


def _result(trials: list[Trial]) -> Json:
    """The row of one combination of settings, over its seeds."""
    by_seed = [trial.scores() for trial in trials]
    returns = [scores["mean"] for scores in by_seed]
    summary = {"scores": returns, "mean": float(np.mean(returns)), "ci95": half_width(returns)}
    summary |= {fault: float(np.mean([scores.get(fault, 0) for scores in by_seed])) for fault in _FAULTS}
    return {"settings": trials[0].varied, **summary, "runs": [str(trial.folder) for trial in trials]}


def _describe(plan: Plan, given: Json) -> Json:
    """The settings that were given and ENV's registration, as JSON. An object counts by a digest of its pickle."""
    described = {name: value for name, value in as_json(plan.settings, plan.env_name).items() if name in given}
    if not callable(given["ENV"]) and (registration := spec_of(plan.env_name)):
        entry_point = registration.entry_point
        made_by = name_of_callable(entry_point) if callable(entry_point) else entry_point
        given = given | {_REGISTRATION: [made_by, registration.kwargs, registration.max_episode_steps]}
        described[_REGISTRATION] = to_json(given[_REGISTRATION])
    for name in described:
        if lost_in_json(given[name]):
            described[name] = [described[name], hashlib.sha256(Parcel.of(given[name], name).forms[0]).hexdigest()]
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
    """The results as a table, best first: those with the fewest faults, and then those with the highest return."""
    faults = [fault for fault in _FAULTS if any(result[fault] for result in results)]
    table = Table(["Settings", "Mean, with its 95% interval", *(_FAULTS[fault] for fault in faults), "By seed"], [])
    for result in sorted(results, key=lambda result: [*(result[fault] for fault in faults), -result["mean"]]):
        by_seed = ", ".join(f"{score:.5g}" for score in result["scores"])
        shares = [percent(result[fault]) for fault in faults]
        table.rows.append([_label(result["settings"]), with_interval(result), *shares, by_seed])
    return str(table)
