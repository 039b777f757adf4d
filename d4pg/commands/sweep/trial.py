"""One run of a sweep, which is trained and scored in a process of its own."""

import contextlib
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple

from d4pg.commands.evaluate import evaluate
from d4pg.commands.sweep.sources import Sources, file_digest
from d4pg.envs import naming
from d4pg.errors import Refusal, RunFailed
from d4pg.files import Json, write_json
from d4pg.networks import code_cache, startup
from d4pg.policy.stored import policy_file
from d4pg.storage.folder import read_json, refuse_if_held
from d4pg.training.launch import launch
from d4pg.training.plan import make_plan
from d4pg.training.workers import evaluation_kwargs
from d4pg.user_code import Parcel

SAVING_SECONDS = 60  # that a run may take to save itself, once it is told to stop
REFUSED = 2  # an exit status
_SCORE, _LOG = "score.json", "train.log"


class Scoring(NamedTuple):
    """How every run of a sweep is scored."""

    episodes: int
    length: int | None  # of an episode, in simulator steps, if the runs' own limits differ


@dataclass(frozen=True)
class Trial:
    """One combination of settings with one seed."""

    varied: Json  # its values of the settings that the sweep varies
    seed: int
    folder: Path
    parcel: Parcel  # what `pack_settings` gave when the sweep began
    sources: Sources
    scoring: Scoring

    @property
    def log(self) -> Path:
        return self.folder / _LOG

    def scores(self) -> Json:
        """The fields of `evaluate`. It is empty unless its present best policy has been scored as is wanted now."""
        scores = read_json(self.folder / _SCORE)
        scoring = Scoring(scores.get("episodes", 0), scores.get("length"))
        return scores if scoring == self.scoring and scores.get("policy") == _policy_digest(self.folder) else {}

    def start(self, group: str) -> BaseProcess:
        """Trains it, or resumes it, and scores it. `group` is the sweep's name in TRACKER."""
        self.folder.mkdir(parents=True, exist_ok=True)
        self.log.touch()
        arguments = (self.parcel, self.seed, self.folder, self.sources, self.scoring, group)
        process = multiprocessing.get_context("spawn").Process(target=_main, args=arguments)
        process.start()
        return process


def pack_settings(given: Json, env_name: str) -> Parcel:
    """The settings and ENV's registration, so that a run need not read the params file, which may be edited."""
    return Parcel.of((given, None if callable(given["ENV"]) else naming.spec_of(env_name)), "A setting")


def _main(parcel: Parcel, seed: int, folder: Path, sources: Sources, scoring: Scoring, group: str) -> None:
    """The main function of a trial's process. It writes score.json, and exits with 0, 1 or REFUSED."""
    with (folder / _LOG).open("a") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    threading.Thread(target=_stop_when_the_sweep_dies, daemon=True).start()
    status = 1
    try:
        given = _unpack_settings(parcel)
        _wait_until_free(folder)
        scores = _train_and_score(given | {"RANDOM_SEED": seed}, folder, scoring, group)
        if not sources.changed():  # otherwise the sweep stops, and says why
            write_json(folder / _SCORE, scores | {"policy": _policy_digest(folder), "length": scoring.length})
            status = 0
    except (Refusal, RunFailed) as error:
        print(f"Error: {error}", file=sys.stderr)
        status = REFUSED if isinstance(error, Refusal) else 1
    except Exception:
        traceback.print_exc()
    finally:
        # Unloading TensorFlow would take a second, and a thread of the user's might never end.
        code_cache.close()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def _train_and_score(given: Json, folder: Path, scoring: Scoring, group: str) -> Json:
    launch(given | {"RUN_DIR": folder, "RESUME": True}, time.monotonic(), hide=startup.OPTIONAL_IMPORTS, group=group)
    s = make_plan(given).settings
    corrected = s.CONTROLLER if s.RESIDUAL is not None and s.CONTROLLER != "pi" else None
    length = scoring.length and math.ceil(scoring.length / s.ACTION_REPEAT)
    plant: Json = {"ENV": s.ENV, "ENV_KWARGS": evaluation_kwargs(s), "MAX_EP_LENGTH": length}
    return evaluate(folder, scoring.episodes, CONTROLLER=corrected, NUM_AGENTS=1, **plant)


def _unpack_settings(parcel: Parcel) -> Json:
    given, registration = parcel.open()
    if registration is not None:
        import gymnasium

        gymnasium.registry[registration.id] = registration
    return given


def _stop_when_the_sweep_dies() -> None:
    """Waits for the sweep's process to end, even by SIGKILL, and then has the run save itself and stop."""
    sweep = multiprocessing.parent_process()
    assert sweep is not None
    sweep.join()
    os.kill(os.getpid(), signal.SIGTERM)


def _wait_until_free(folder: Path) -> None:
    """The run of a sweep that has just been killed may still be saving itself."""
    deadline = time.monotonic() + SAVING_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(Refusal):
            return refuse_if_held(folder)
        time.sleep(0.2)


def _policy_digest(folder: Path) -> str | None:
    with contextlib.suppress(Refusal):
        return file_digest(policy_file(folder))
    return None
