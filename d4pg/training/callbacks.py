"""Callbacks, which run in the main process at fixed points of a run: the seam, and those that settings ask for."""

import contextlib
import copy
import inspect
import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from d4pg.acting.jobs import Film
from d4pg.config.settings import Settings
from d4pg.console import notice
from d4pg.errors import Refusal
from d4pg.files import Json, atomic_write, lost_in_json
from d4pg.policy.task import Task
from d4pg.runtime.supervisor import Finished
from d4pg.storage.folder import RunFolder
from d4pg.storage.tables import Row
from d4pg.training.outcome import Check
from d4pg.training.plan import Plan, as_json
from d4pg.training.ranking import Ranking
from d4pg.user_code import find_object

if TYPE_CHECKING:
    from d4pg.algorithms.d4pg import D4PGLearner
    from d4pg.algorithms.learner import BaseLearner
    from d4pg.training.loop import Trainer
    from d4pg.training.trained_agent import TrainedAgent

SETTLING_UPDATES = 1500  # for which the actor ignores a new critic, and the time constant of the hand-over after that
_CLONING_WEIGHT = 50.0
_LOGGED_SHARE_AFTER, _LOGGED_SHARE_BEFORE = 0.1, 0.5  # of a batch, after the hand-over and before it
_FILMED_SEED = 2**24  # the same episode each time, so that videos can be compared


class Callback:
    """Subclass it, override any of its hooks, and list it in CALLBACKS. An error in a hook saves and ends the run."""

    def on_start(self, run: "Run") -> None:
        """The networks are built, and this launch has made no update yet. A resumed run calls it again."""

    def on_update(self, run: "Run") -> None:
        """A compiled call has returned. For D4PG that is a group of up to 48 updates."""

    def on_evaluation(self, run: "Run", row: Row) -> None:
        """`row` has just been added to eval.csv."""

    def on_log(self, run: "Run", step: int, scalars: dict[str, float]) -> None:
        """These numbers have just gone to TensorBoard, at this environment step."""

    def on_video(self, run: "Run", step: int, path: Path) -> None:
        """VIDEO_EVERY has recorded the policy of this environment step, as a GIF file."""

    def on_end(self, run: "Run") -> None:
        """The run is over and saved, however it ended: `run.status` says how."""

    def state(self) -> Any:
        """What a checkpoint should keep for this callback: numbers, text, lists and dicts."""

    def restore(self, state: Any) -> None:
        """Takes back what `state` gave, before `on_start` of a resumed run."""


class Run:
    """The run, as a callback sees it.

    Attributes:
        settings: All of the run's settings, as attributes.
        config: The same, as config.json holds them.
        folder: Its `path` is the run's folder.
        learner: What updates the networks. It is private, but for its list `actor_losses` and its `discount`.
        status: In `on_end`, that of the run's `Result`.
        group: The name under which a tracker shows this run together with others.
    """

    def __init__(self, trainer: "Trainer", plan: Plan, folder: RunFolder, group: str | None) -> None:
        self._trainer = trainer
        self.settings: Settings = plan.settings
        self.config = as_json(plan.settings, plan.env_name)
        self.folder = folder
        self.learner: BaseLearner = trainer.learner
        self.status = "failed"
        self.group = group

    @property
    def env_steps(self) -> int:
        return self._trainer.counters.env_steps

    @property
    def updates(self) -> int:
        return self._trainer.counters.updates

    @property
    def agent(self) -> "TrainedAgent":
        """The networks and the replay as they are now, as `d4pg.load_agent` gives them."""
        from d4pg.training.trained_agent import TrainedAgent

        return TrainedAgent(self.learner)

    def log(self, name: str, value: float) -> None:
        """Sends a number to TensorBoard and to TRACKER, at the present step."""
        self._trainer.logs.add_scalars({str(name): float(value)})

    def stop(self) -> None:
        """Ends the run as soon as it is saved, with the status "interrupted"."""
        evaluations = self._trainer.evaluations
        evaluations.stop_status = evaluations.stop_status or "interrupted"

    def set_attr(self, name: str, value: object) -> None:
        """Sets an attribute of every training simulator, from its next episode on. Evaluation keeps its own plant."""
        if lost_in_json(value):
            raise Refusal(
                f"set_attr cannot keep a {type(value).__name__} in a checkpoint. Give {name} numbers, text, arrays, "
                "or lists and dicts of them."
            )
        collection = self._trainer.collection
        collection.attributes = collection.attributes | {name: copy.deepcopy(value)}

    def trial(self, job: object, receive: Callable[[Any], None]) -> None:
        """Has the evaluator run a job with the present policy. `receive` gets the result, or None if it was lost."""
        self._trainer.send_trial(job, receive)

    def show_video(self, step: int, path: Path) -> None:
        """Sends a GIF file to TensorBoard and to TRACKER."""
        self._trainer.logs.add_video(step, path.read_bytes())
        self._trainer.callbacks.call("on_video", step, path)


class Extension(Callback):
    """A layer above training, such as process control, that also has a say before the run starts and in its verdict.

    This one adds nothing.
    """

    def complete(self, plan: Plan) -> Plan:
        """Fills in the plan's `controller` and `monitors`. It is called before the probes, and again after them."""
        return plan

    def probes(self, plan: Plan, task: Task) -> list[object]:
        """Jobs for the evaluator, which run before a new run's networks are built."""
        return []

    def with_results(self, plan: Plan, task: Task, probes: list[object], done: list[Finished]) -> tuple[Plan, Task]:
        """Applies the probes' results. Those that kept failing are not among `done`."""
        return plan, task

    def callbacks(self, plan: Plan) -> list[Callback]:
        return []

    def ranking(self, plan: Plan) -> Ranking:
        return Ranking(plan.settings.BEST_BY)

    def checks(self, plan: Plan) -> dict[str, Check]:
        """For further findings, by their kinds."""
        return {}


class Callbacks:
    """Calls a hook on each of a run's callbacks, in their order.

    Attributes:
        error: The latest that the user's code raised. An OSError of the user's own must not be taken for a full disk.
    """

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self._callbacks = callbacks
        self._started: list[Callback] = []
        self._under_way: set[tuple[int, str]] = set()
        self.error: BaseException | None = None
        # Checkpoints keep their states under these. A second callback of one class is "Name1".
        kinds = [type(callback).__name__ for callback in callbacks]
        self._names = [f"{kind}{kinds[:index].count(kind) or ''}" for index, kind in enumerate(kinds)]
        self._states: Json = {}

    def start(self, run: Run, states: Json) -> None:
        self._run = run
        self._states = dict(states)
        for name, callback in zip(self._names, self._callbacks, strict=True):
            if states.get(name) is not None:
                self.run_users_code(callback.restore, states[name])
            self.run_users_code(callback.on_start, run)
            self._started.append(callback)

    def call(self, hook: str, *arguments: object) -> None:
        for callback in self._started:
            if (call := (id(callback), hook)) not in self._under_way:  # `on_log` may itself log
                self._under_way.add(call)
                try:
                    self.run_users_code(getattr(callback, hook), self._run, *arguments)
                finally:
                    self._under_way.remove(call)

    def end(self, status: str) -> None:
        """Calls each `on_end`, last first, even if one fails. After a failure, their own errors would only hide it."""
        with contextlib.suppress(*([Exception] if status == "failed" else [])), contextlib.ExitStack() as stack:
            for callback in self._started:
                self._run.status = status
                stack.callback(callback.on_end, self._run)

    def states(self) -> Json:
        """What a checkpoint keeps. A callback that has failed, or has not started, keeps its last state."""
        for name, callback in zip(self._names, self._started, strict=False):
            with contextlib.suppress(*([Exception] if self.error else [])):
                self._states[name] = self.run_users_code(_state_as_json, callback)
        return dict(self._states)

    def run_users_code(self, hook: Callable[..., Any], *arguments: object) -> Any:
        try:
            return hook(*arguments)
        except Exception as error:
            self.error = error
            raise


def _state_as_json(callback: Callback) -> Any:
    def plain(value: object) -> object:
        if not isinstance(value, np.generic | np.ndarray):
            kinds = f"{type(callback).__name__}.state() holds a {type(value).__name__}"
            raise Refusal(f"{kinds}. Return numbers, text, and lists and dicts of them.")
        return value.tolist()

    return json.loads(json.dumps(callback.state(), default=plain))


def users_callbacks(settings: Settings) -> list[Callback]:
    """CALLBACKS as instances."""
    found = (find_object(item, "CALLBACKS") if isinstance(item, str) else item for item in settings.CALLBACKS or ())
    callbacks: list[Any] = [item() if inspect.isclass(item) and issubclass(item, Callback) else item for item in found]
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise Refusal(f"CALLBACKS holds {callback!r:.80}. Give instances or subclasses of d4pg.Callback.")
    return callbacks


class HandOver(Callback):
    """The hand-over from START_FROM, CONTROLLER or DEMONSTRATIONS to the critic's own judgement.

    While the critic settles, an untrained actor clones the controller or the logs, and one that already acts well
    keeps still. The critic's advice then takes over exponentially.
    """

    def on_start(self, run: Run) -> None:
        from d4pg.algorithms.terms import Cloning  # which needs TensorFlow

        self._learner = cast("D4PGLearner", run.learner)
        self._cloning = Cloning()
        if run.settings.CONTROLLER is not None or run.settings.DEMONSTRATIONS is not None:
            self._learner.actor_losses.append(self._cloning)
        self.on_update(run)

    def on_update(self, run: Run) -> None:
        s, learner = run.settings, self._learner
        remaining = math.exp(-max(0, run.updates / SETTLING_UPDATES - 1))
        acts_well = s.START_FROM is not None or s.RESIDUAL is not None
        learner.actor_rate_factor = 1 - remaining if acts_well else 1.0
        learner.policy_gradient_weight = 1 - remaining
        learner.logged_share = _LOGGED_SHARE_AFTER + remaining * (_LOGGED_SHARE_BEFORE - _LOGGED_SHARE_AFTER)
        # A correction's error is small beside the plant's range, in which the weight is meant.
        self._cloning.weight = _CLONING_WEIGHT * (s.RESIDUAL or 1) ** 2 * remaining


class Videos(Callback):
    """VIDEO_EVERY: the evaluator films an episode, which goes to the run's videos/, to TensorBoard and to callbacks."""

    def on_start(self, run: Run) -> None:
        self._every = cast(int, run.settings.VIDEO_EVERY)
        self._filmed = run.env_steps // self._every  # the number of the latest multiple
        self._is_ready = True

    def on_update(self, run: Run) -> None:
        if self._is_ready and run.env_steps // self._every > self._filmed:
            step = run.env_steps
            self._filmed = step // self._every
            self._is_ready = False
            run.trial(Film(_FILMED_SEED), lambda gif: self._keep(run, step, gif))

    def _keep(self, run: Run, step: int, gif: bytes | None) -> None:
        self._is_ready = gif != b""
        if gif is None:  # the evaluator was lost
            return
        if not gif:
            notice('VIDEO_EVERY needs render() to return an RGB array under render_mode="rgb_array". It is now off.')
            return
        path = run.folder.path / "videos" / f"step_{step}.gif"
        with atomic_write(path) as file:
            file.write(gif)
        run.show_video(step, path)


class OnEvaluation(Callback):
    """The `on_evaluation` argument of `train`: a function of the row, which stops the run by returning False."""

    def __init__(self, function: Callable[[Row], object]) -> None:
        self._function = function

    def on_evaluation(self, run: Run, row: Row) -> None:
        answer = self._function(row)
        if isinstance(answer, bool | np.bool_) and not answer:
            run.stop()
