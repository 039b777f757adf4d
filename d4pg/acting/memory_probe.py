"""Finding before training whether a policy needs MEMORY, and how far back it must reach.

The simulator is driven at random. Ridge regressions then predict each observed number's next change, from the present
alone and with the past as well. Where the observation is the whole state, the past adds nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from d4pg.acting.actors import ChoosingActor
from d4pg.acting.runner import Runner
from d4pg.envs.simulator import Progress, Scenario, Simulators
from d4pg.policy.network import Network
from d4pg.policy.parts import Memory
from d4pg.policy.task import Task

PROBED_STEPS = 1000
_LEAST_STEPS = 200
_MOST_INPUTS = 48  # a regression on more would need more steps
_LONGEST_HOLD = 64  # steps
_RANDOM_FEATURES, _FOLDS, _RIDGE = 128, 4, 1e-3
# The past must add this much R squared, and leave at most this share of the error that the present leaves. It adds a
# little on any nonlinear plant, by hinting at the local slope.
_LEAST_GAIN, _MOST_ERROR_LEFT = 0.1, 1 / 3
_MOST_UNEXPLAINED, _TIE = 0.9, 0.005  # of the variance
_POLES = 6
_SPANS = (8, 16, 32, 64)  # candidates for the slowest average's time constant, in steps
_SPAN_FACTOR = 4  # a policy must also estimate loads, which takes longer than predicting one step
_USUAL_SPAN = 32


class Transitions(NamedTuple):
    """Consecutive steps of one simulator, as [steps, numbers]."""

    present: np.ndarray  # what the policy would see without MEMORY, and the action that the plant then got
    signals: np.ndarray  # what MEMORY averages: the observed vector, and the action before
    changes: np.ndarray  # of the observed vector, over the step
    first: np.ndarray  # [steps]: True where an episode starts


def is_worth_probing(task: Task) -> bool:
    """Whether MEMORY=None can turn out to be on. Pictures, wide vectors and goals for hindsight replay leave it off."""
    return bool(task.tracked) or (_can_be_probed(task) and not task.has_goals)


def _can_be_probed(task: Task) -> bool:
    inputs = task.observer.width(_present_fields(task)) + task.actions.size
    return not task.observer.cameras and inputs <= _MOST_INPUTS


def _present_fields(task: Task) -> list[str]:
    """What the policy sees without MEMORY. The errors are left out, since they follow from the vector."""
    return [name for name in task.observer.for_actor if name not in task.observer.zero_at_rest]


def poles_for(span: float) -> tuple[float, ...]:
    """The poles of leaky averages whose time constants go from 1 step to `span` steps in equal ratios."""
    return tuple(round(1 - 1 / float(steps), 4) for steps in np.geomspace(1, span, _POLES))


def usual_poles() -> tuple[float, ...]:
    return poles_for(_USUAL_SPAN)


@dataclass(frozen=True)
class MemoryProbe:
    """A job whose result is the poles of MEMORY's averages, or () for no memory.

    Attributes:
        forced: Memory is on in any case, as it also is with TRACKING, and the probe only sets its span.
        steps: To take. With none, it assumes the usual span.
    """

    forced: bool = False
    steps: int = PROBED_STEPS

    def run(self, simulators: Simulators, network: Network | None = None) -> Progress[tuple[float, ...]]:
        # Not the run's seed: every seed of an experiment must get the same networks.
        task, rng = simulators.task, np.random.default_rng(0)
        span, past_helps = _USUAL_SPAN, False
        if _can_be_probed(task) and self.steps:
            steps = yield from _drive(simulators, rng)
            if steps is not None:
                span, past_helps = weigh_the_past(steps, rng)
        return poles_for(span) if past_helps or self.forced or task.tracked else ()


def _drive(simulators: Simulators, rng: np.random.Generator) -> Progress[Transitions | None]:
    """Holds each random action for k steps, with a chance of about 1 / k^2, so that every time scale is excited.

    Returns None if the simulator gives too few finite steps.
    """
    observer, actions = simulators.task.observer, simulators.actions
    holds = np.minimum(1 / (1 - rng.random(PROBED_STEPS)), _LONGEST_HOLD).astype(int)
    draws = iter(np.repeat(np.arange(PROBED_STEPS), holds).tolist())
    options = rng.random((PROBED_STEPS, actions.size))  # the position of a continuous action, or a choice's preferences

    def choose(observations: np.ndarray) -> np.ndarray:
        scores = (2 * options[[next(draws)] * len(observations)] - 1).astype(np.float32)
        return actions.asking_for(actions.best_allowed(scores, actions.allowed(observations)), observations)

    seeds = iter([int(rng.integers(2**31))])  # only the first reset is seeded: some simulators rebuild when they are
    runner = Runner(simulators, ChoosingActor(choose), lambda index: None if index else Scenario(next(seeds, None)))
    rows = []
    for _ in range(PROBED_STEPS):
        step = yield from runner.step()
        if step.valid[0]:
            rows.append((step.observations[:1], step.applied[:1], step.next_observations[:1], step.first[:1]))
    if len(rows) < _LEAST_STEPS:
        return None
    observations, applied, following, first = map(np.concatenate, zip(*rows, strict=True))
    width = observer.vectors["vector"].shape[0]
    vector, next_vector = observations["vector"][:, -width:], following["vector"][:, -width:]
    last_action = np.where(first[:, None], 0, np.roll(applied, 1, 0))
    present = np.hstack([*(observations[name] for name in _present_fields(simulators.task)), applied])
    return Transitions(present, np.hstack([vector, last_action]), next_vector - vector, first)


def weigh_the_past(steps: Transitions, rng: np.random.Generator) -> tuple[int, bool]:
    """The span of memory that suits these steps, and whether memory predicts much that the present does not."""
    changes = _standardised(steps.changes)
    if not changes.size:
        return _USUAL_SPAN, False
    linear = _standardised(steps.present)
    directions = rng.standard_normal((linear.shape[1], _RANDOM_FEATURES)) / np.sqrt(max(1, linear.shape[1]))
    nonlinear = np.hstack([linear, np.tanh(linear @ directions + rng.standard_normal(_RANDOM_FEATURES))])
    pasts = {span: _standardised(_distances(steps, poles_for(span))) for span in _SPANS}
    errors = {span: _held_out_error(np.hstack([linear, past]), changes) for span, past in pasts.items()}
    least = min(error.mean() for error in errors.values())
    span = next(span for span in _SPANS if errors[span].mean() <= least + _TIE)
    # Here neighbouring steps go to different folds. Otherwise the present must extrapolate to states that it has not
    # seen, and on any smooth nonlinear plant the last change alone predicts better.
    order = np.argsort(np.arange(len(changes)) % _FOLDS, kind="stable")

    def least_error(*more_inputs: np.ndarray) -> np.ndarray:
        choices = (np.hstack([present, *more_inputs])[order] for present in (linear, nonlinear))
        return np.minimum(*(_held_out_error(inputs, changes[order]) for inputs in choices))

    without, with_past = least_error(), least_error(pasts[span])
    predictable = with_past < _MOST_UNEXPLAINED  # unlike a set-point's steps, or a sensor of pure noise
    before, after = without[predictable].sum(), with_past[predictable].sum()
    past_helps = after < _MOST_ERROR_LEFT * before and before - after > _LEAST_GAIN * predictable.sum()
    return span * _SPAN_FACTOR, bool(past_helps)


def _distances(steps: Transitions, poles: Sequence[float]) -> np.ndarray:
    """[steps, numbers]: the features that MEMORY gives with these poles."""
    memory = Memory(poles, {"signals": steps.signals.shape[1]})
    rows: list[np.ndarray] = []
    for row, first in zip(steps.signals[:, None], steps.first, strict=True):
        if first or not rows:
            state = memory.start({"signals": row})
        fields, state = memory.step({"signals": row}, state)
        rows.append(fields["memory"])
    return np.concatenate(rows)


def _standardised(columns: np.ndarray) -> np.ndarray:
    """The columns, scaled to zero mean and unit variance. Constant ones are left out."""
    varying = columns[:, np.ptp(columns, axis=0) > 0].astype(np.float64)
    return (varying - varying.mean(0)) / varying.std(0)


def _held_out_error(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """For each standardised target, 1 - R squared of a ridge regression, over folds of consecutive rows."""
    inputs = np.column_stack([inputs, np.ones(len(inputs))])
    squares, products = inputs.T @ inputs + _RIDGE * np.eye(inputs.shape[1]), inputs.T @ targets
    misses = []
    for x, y in zip(np.array_split(inputs, _FOLDS), np.array_split(targets, _FOLDS), strict=True):
        misses.append(y - x @ np.linalg.solve(squares - x.T @ x, products - x.T @ y))
    return np.minimum(np.square(np.concatenate(misses)).mean(0), 1)
