"""The controller "pi": PI loops that are paired and tuned on the simulator, in a worker."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass

from d4pg.acting.evaluator import Evaluator
from d4pg.config.settings import Settings
from d4pg.control.experiments import Experiments
from d4pg.control.pi import PiController
from d4pg.envs.adapter import AnyEnv
from d4pg.envs.simulator import Progress, Simulators
from d4pg.envs.source import EnvSource
from d4pg.errors import Refusal
from d4pg.policy.preprocessing import Preprocessing
from d4pg.policy.task import Task
from d4pg.runtime.processes import ProcessLauncher
from d4pg.runtime.supervisor import Supervisor

_MOST_SIGNALS = 32


@dataclass(frozen=True)
class TunePi:
    """A job for the evaluator. Its result is a PiController, or the Refusal that says why there is none."""

    seed: int = 0

    def run(self, simulators: Simulators, network: object) -> Progress[PiController | Refusal]:
        try:
            return (yield from tune(simulators.envs[0], simulators.task, self.seed))
        except Refusal as refusal:
            return refusal


def tune(env: AnyEnv, task: Task, seed: int = 0) -> Progress[PiController]:
    """Yields as a worker's job does. The same simulator and seed give the same gains."""
    if not task.tracked:
        raise Refusal('"pi" needs to know the loops. Set TRACKING to each measured signal and its set-point.')
    if task.actions.choices:
        raise Refusal(f'"pi" needs continuous actions, and these are {task.action_space}. Give your own controller.')
    if max(len(task.tracked), task.actions.size) > _MOST_SIGNALS:
        raise Refusal(f'"pi" takes at most {_MOST_SIGNALS} tracked signals and actuators. Give your own controller.')
    from d4pg.control.tuner import Tuner  # SciPy's optimisers, which only the worker needs

    # Under RESIDUAL the loops are part of the policy, which acts once in every ACTION_REPEAT steps.
    hold = task.preprocessing.action_repeat if task.preprocessing.residual is not None else 1
    return (yield from Tuner(Experiments(env, task, hold), seed).tune())


def tuned_pi(
    source: EnvSource, preprocessing: Preprocessing, seed: int = 0, timeout: float = Settings.AGENT_TIMEOUT
) -> PiController:
    """Tunes loops that stand alone, in a worker process of its own. `timeout` is as AGENT_TIMEOUT."""
    standing_alone = dataclasses.replace(preprocessing, residual=None, pid=None)

    def recipe(replacements: int) -> Callable[[], Evaluator]:
        return functools.partial(Evaluator, source, standing_alone, 0)

    with Supervisor(ProcessLauncher(), {"the tuner": recipe}, timeout) as supervisor:
        answers = supervisor.ask(TunePi(seed), [["the tuner"]])
    assert answers is not None  # it waits for as long as the worker lives
    (result,) = answers
    if isinstance(result, Refusal):
        raise result
    return result
