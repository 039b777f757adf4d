"""Whether a loop comes to rest, and how much actuator gain and extra dead time it tolerates.

A user's simulator has noise and set-point steps that cannot be switched off, but it repeats them for the same seed. So
an episode is played twice, once with a small bump on the actuators, and the difference is the loop's response to the
bump alone. A changed gain or dead time acts only on that difference, which therefore starts from an unsaturated loop.
"""

import contextlib
import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from d4pg.acting.actors import Actor, ControllerActor, PolicyActor
from d4pg.acting.evaluator import play
from d4pg.envs.simulator import ACTUATOR_GAIN, DEAD_TIME, Progress, Scenario, Simulators
from d4pg.files import Json
from d4pg.policy.network import Network
from d4pg.policy.spaces import Space

COST_FACTOR = 2  # the margins end where the cost reaches this many times the nominal plant's
WIDEST_GAIN = 8  # factors are searched from its reciprocal up to it
_GAIN_STEPS_PER_DOUBLING = 32  # so a margin is found to within 2.2%
# What a model of a plant is commonly wrong by. Margins that do not cover it are called thin.
USUAL_GAIN_ERROR = 0.3
USUAL_DEAD_TIME_ERROR = 2
DEAD_TIMES_TO_WATCH = 10  # an episode with room for fewer cannot show whether a swing dies away

# Bumps are shares of how far the actuators move in the episode. The large one is for a loop with a coarse sensor or a
# dead band, whose response to the small one is lost in the jitter.
_SMALL_BUMP = 0.02
_LARGE_BUMP = 0.4
_GONE = 0.02  # of the bump
_LASTING = 0.15  # of the bump; the response of a loop that is merely slow stays under this
_DECAY = 0.7  # from one third of the episode to the next
_AT_BOUND = 0.999  # half ranges
_SMALLEST_SWING = 0.04  # half ranges from peak to peak; less is the hunting of any digital loop
_WIDE_SWING = 0.5


class Signals(NamedTuple):
    """An experiment's result, with a row for each simulator step until its episode ended or crashed."""

    actions: np.ndarray  # [steps, actions.size], in half ranges
    observations: np.ndarray  # [steps, features], as in a Trace


@dataclass(frozen=True)
class Experiment:
    """A job for the evaluator: one episode, in which the plant gets `reference + gain * (command - reference) + bump`.

    The command is the policy's or the controller's. With no reference, the plant gets just that.
    """

    scenario: Scenario
    action_space: Space | None  # the policy's
    reference: np.ndarray | None = None  # [steps, actions.size], in half ranges
    bump: np.ndarray | None = None  # likewise
    gain: float = 1.0
    dead_time: int = 0  # steps by which the command's deviation from the reference arrives late

    def run(self, simulators: Simulators, network: Network | None) -> Progress[Signals]:
        simulators.act_as_trained_for(self.action_space or simulators.task.action_space)
        for index in range(simulators.count):  # a vector environment takes a seed only when all of it is reset
            simulators.abandon(index)
        actor = _ExperimentActor(ControllerActor() if network is None else PolicyActor(network), self)
        repeat = simulators.task.preprocessing.action_repeat
        most_steps = None if self.reference is None else math.ceil(len(self.reference) / repeat)
        # Held or unstable actuators may take a simulator where it cannot go. The signals then end early.
        with contextlib.suppress(Exception):
            yield from play(simulators, actor, [self.scenario], most_steps=most_steps)
        return Signals(np.array(actor.given), np.array(actor.shown))


class _ExperimentActor(Actor):
    """Stands between another actor and the first simulator, and keeps what passes."""

    acts_at_every_step = True

    def __init__(self, inner: Actor, experiment: Experiment) -> None:
        self._inner = inner
        self._experiment = experiment
        self._deviations = deque(np.zeros(experiment.dead_time))
        self.given: list[np.ndarray] = []
        self.shown: list[np.ndarray] = []

    def start(self, indices: np.ndarray, positions: np.ndarray) -> None:
        self._inner.connect(self.simulators)
        self._inner.start(indices, positions)

    def observe(self, indices: np.ndarray) -> None:
        self._inner.observe(indices)

    def act(self, indices: np.ndarray) -> None:
        task = self.simulators.task
        experiment = self._experiment
        step = len(self.given)
        if self._inner.acts_at_every_step or step % task.preprocessing.action_repeat == 0:
            self._inner.act(indices)
        self.applied = self._inner.applied.copy()
        if experiment.reference is not None and step < len(experiment.reference):
            reference = experiment.reference[step]
            self._deviations.append(self.applied[0] - reference)
            bump = 0 if experiment.bump is None else experiment.bump[step]
            action = reference + experiment.gain * self._deviations.popleft() + bump
            self.applied[0] = self.simulators.actions.saturate(action)
        self.given.append(self.applied[0])
        self.shown.append(np.concatenate([[], *(self.simulators.frames[name][0] for name in task.observer.vectors)]))


class _Envelope(NamedTuple):
    """The root mean square of the actuators' response to a bump in each third of the time, as a share of the bump."""

    first: float
    middle: float
    last: float

    @property
    def dies_away(self) -> bool:
        return self.last < _GONE or (self.middle < min(self.first, 1) and self.last < _DECAY * self.middle)

    @property
    def lasts(self) -> bool:
        return self.last > _LASTING and self.last >= _DECAY * min(self.middle, 1)


class StabilityTest:
    """Tests one controller on one plant.

    Args:
        run: Has workers do some experiments, and returns their results in order.
        plain: A few episodes to test on, each as an Experiment with no reference.

    Attributes:
        held: For each of their seeds, the observations with the actuators held still, which show what comes from
            outside the loop.
        unstable_seed: That of an episode in which the unchanged loop was found not to come to rest.
    """

    def __init__(self, run: Callable[[list[Experiment]], list[Signals]], plain: Sequence[Experiment]) -> None:
        self._run = run
        *results, again = run([*plain, plain[0]])
        played = [(each, result.actions) for each, result in zip(plain, results, strict=True) if len(result.actions)]
        self._actions = {each.scenario.seed or 0: actions for each, actions in played}
        still = run([replace(each, reference=_usual_action(actions), gain=0) for each, actions in played])
        self.held = {seed: result.observations for seed, result in zip(self._actions, still, strict=True)}
        # Only an episode that repeats itself, and that is off the bounds for long enough, shows a response to a bump.
        first = results[0].actions
        is_repeatable = again.actions.shape == first.shape and np.allclose(again.actions, first, atol=1e-5)
        self._replays = {
            each.scenario.seed: replace(each, reference=actions)
            for each, actions in played
            if is_repeatable and _is_free(actions).sum() >= max(6, len(actions) / 4)
        }
        self.unstable_seed: int | None = None

    def comes_to_rest(self, change: Json, actions: Mapping[int, np.ndarray] | None = None) -> bool | None:
        """Whether the loop does, with this gain or dead time. None if the episodes cannot show it.

        `actions` are those of some episodes on the changed plant, in half ranges and by their seeds.
        """
        actions = self._actions if actions is None else actions
        changed = {"gain": change.get(ACTUATOR_GAIN, 1), "dead_time": change.get(DEAD_TIME, 0)}
        results: set[bool | None] = set()
        for seed, held in self.held.items():
            if seed in actions and hunts(actions[seed], held):
                results.add(False)
            elif seed in self._replays:
                results.add(self._recovers(replace(self._replays[seed], **changed)))
            if False in results:
                self.unstable_seed = self.unstable_seed if change else seed
                return False
        return results == {True} or None

    def _recovers(self, replay: Experiment) -> bool | None:
        """Whether the response to a bump dies away. None if the loop is too slow for its episode to tell."""
        assert replay.reference is not None
        # Saturation damps a response, so watch the longest stretch without it. If that is short, try both bumps.
        free = np.flatnonzero(_is_free(replay.reference))
        stretch = max(np.split(free, np.flatnonzero(np.diff(free) > 1) + 1), key=len)
        is_long = len(stretch) >= max(len(replay.reference) / 3, DEAD_TIMES_TO_WATCH * max(2, replay.dead_time))
        steps = stretch if is_long else free
        small = self._response(replay, steps, _SMALL_BUMP)
        if is_long and small.dies_away and small.first > 1e-3:  # a coarse sensor may not have seen it at all
            return True
        large = self._response(replay, steps, _LARGE_BUMP)
        if large.last < _GONE or (small.dies_away and large.dies_away):
            # Frequent saturation lowers the gain on average, so the loop must also bear having that made up.
            restored = replace(replay, gain=replay.gain * len(replay.reference) / len(free))
            return is_long or self._response(restored, steps, _SMALL_BUMP).dies_away or None
        return False if small.lasts or large.lasts else None

    def _response(self, replay: Experiment, steps: np.ndarray, share: float) -> _Envelope:
        """Bumps the actuators at the first of these steps, and follows them over the rest."""
        reference = replay.reference
        assert reference is not None
        moved = float(np.ptp(reference, axis=0).max())
        size = share * (min(moved, 1) if moved > 1e-4 else 1)
        # Unequal weights also excite a mode in which two actuators oppose each other, and a pulse that fades excites
        # every frequency. It points away from the nearer bound.
        weights = 0.2 + np.random.default_rng(replay.scenario.seed).random(len(reference[0]))
        bump = np.zeros(reference.shape)
        bump[steps] = -np.copysign(size * weights / weights.max(), reference[steps].mean(0))
        bump[steps] *= np.exp(-30 * np.linspace(0, 1, len(steps)))[:, None]
        (result,) = self._run([replace(replay, bump=bump)])
        if len(result.actions) <= steps[int(0.9 * len(steps))]:  # it tripped, blew up or crashed
            return _Envelope(math.inf, math.inf, math.inf)
        steps = steps[steps < len(result.actions)]
        first, middle, last = np.array_split((result.actions[steps] - reference[steps] - bump[steps]) / size, 3)
        if reference.shape[1] > 1:  # spare actuators may come to rest at a new balance
            middle = middle - last.mean(0)
            last = last - last.mean(0)
        return _Envelope(*(float(np.sqrt(np.mean(third**2, axis=0)).max()) for third in (first, middle, last)))


def _is_free(actions: np.ndarray) -> np.ndarray:
    """For each step, whether any actuator is off its bounds."""
    return (np.abs(actions) < _AT_BOUND).any(1)


def _usual_action(actions: np.ndarray) -> np.ndarray:
    """At every step, the one of `actions` that is nearest to their mean."""
    return np.broadcast_to(actions[np.abs(actions - actions.mean(0)).sum(1).argmin()], actions.shape)


def hunts(actions: np.ndarray, held: np.ndarray) -> bool:
    """Whether an actuator swings from bound to bound, or keeps up an oscillation that does not come from outside.

    A bump may leave no trace in such a limit cycle, since the actuator's bounds wipe it out.

    Args:
        actions: [steps, actuators], in half ranges.
        held: [steps, features], the observations of the same episode with the actuators held.
    """
    lengths = [length for length in len(actions) // np.array([2, 3, 4, 6, 8, 16]) if length >= 24]
    windows = [slice(end - each, end) for each in lengths for end in range(len(actions), each - 1, -(each // 4))]
    for action in actions.T:
        at_bounds = np.sign(action[np.abs(action) >= _AT_BOUND])
        if len(at_bounds) > len(action) / 2 and np.count_nonzero(np.diff(at_bounds)) > max(6, len(action) / 20):
            return True
        for window in windows:
            length = window.stop - window.start
            early, late = (np.ptp(half) for half in np.array_split(action[window], 2))
            if late < max(_SMALLEST_SWING, 0.9 * early) or not (period := _period(action[window], 0.9)):
                continue
            # Noise may repeat itself by chance, but not for long, and not with a wide swing.
            is_sure = late >= _WIDE_SWING or length >= max(60, 3 * period)
            outside = [_period(signal, 0.5) for signal in held[window].T] if len(held) >= window.stop else []
            if is_sure and not any(abs(other - period) <= 0.2 * period for other in outside):
                return True
    return False


def _period(signal: np.ndarray, likeness: float) -> int:
    """The first lag at which a signal's autocorrelation has risen from below 0 to a peak over `likeness`, or 0."""
    from scipy.signal import correlate, detrend

    rounding = 1e-6 * np.abs(signal).max()
    signal = detrend(signal.astype(float))
    if np.ptp(signal) <= rounding:
        return 0
    lags = np.arange(len(signal) // 2 + 1)
    energy = np.cumsum(np.r_[0, signal**2])
    overlap = (energy[-1] - energy[lags] + energy[len(signal) - lags]) / 2
    correlation = correlate(signal, signal)[len(signal) - 1 + lags] / np.maximum(overlap, 1e-30)
    is_peak = np.r_[correlation[:-1] >= correlation[1:], False]
    return int(np.argmax(is_peak & (correlation > likeness) & (np.minimum.accumulate(correlation) < 0)))


class Performance(NamedTuple):
    """How a controller did on one plant."""

    cost: float  # the mean over the episodes; 0 or more on the nominal plant, and infinite if any blew up
    safe: bool  # it comes to rest, breaks no limit, and trips no more often than on the nominal plant


@dataclass
class Margins:
    """The margins, which are None if even the nominal plant is not safe, and every plant that was tried."""

    longest_dead_time: int  # that was searched
    gain: tuple[float, float] | None = None
    dead_time: int | None = None  # in simulator steps
    by_gain: dict[float, Performance] = field(default_factory=dict)
    by_dead_time: dict[int, Performance] = field(default_factory=dict)

    @property
    def are_ample(self) -> bool:
        if self.gain is None or self.dead_time is None:
            return False
        covers_gain = self.gain[0] <= 1 - USUAL_GAIN_ERROR and self.gain[1] >= 1 + USUAL_GAIN_ERROR
        return covers_gain and self.dead_time >= USUAL_DEAD_TIME_ERROR

    def fill_in(self, play: Callable[[Json], Performance]) -> None:
        """Also plays some plants whatever the margins are, so that a chart can compare two controllers on them."""
        self.by_gain |= {gain: play({ACTUATOR_GAIN: gain}) for gain in {0.5, 0.707, 1.414, 2} - self.by_gain.keys()}
        self.by_dead_time |= {steps: play({DEAD_TIME: steps}) for steps in {1, 2, 4} - self.by_dead_time.keys()}


def find_margins(play: Callable[[Json], Performance], nominal: Performance, longest_dead_time: int) -> Margins:
    """Changes the gain and the dead time, one at a time, until the cost doubles or the loop is unsafe.

    Args:
        play: Plays the episodes on a changed plant, such as `{"actuator_gain": 1.4}` or `{"dead_time": 3}`.
        nominal: The performance in the same episodes on the plant as it is.
        longest_dead_time: Where to stop searching, in simulator steps.
    """
    margins = Margins(longest_dead_time, by_gain={1.0: nominal}, by_dead_time={0: nominal})
    if not nominal.safe:
        return margins

    def furthest(name: str, tried: dict, values: Sequence[float], strides: Sequence[float]) -> float:
        """Walks out along the `strides` among `values` until one is not tolerated, and then bisects back."""

        def tolerates(index: int) -> bool:
            tried[values[index]] = found = play({name: values[index]})
            return found.safe and found.cost <= COST_FACTOR * nominal.cost

        good = 0
        for bad in map(values.index, strides):
            if not tolerates(bad):
                break
            good = bad
        while bad - good > 1:
            middle = (good + bad) // 2
            if tolerates(middle):
                good = middle
            else:
                bad = middle
        return values[good]

    def gain_margin(sign: int) -> float:
        steps = range(round(math.log2(WIDEST_GAIN)) * _GAIN_STEPS_PER_DOUBLING + 1)
        factors = [round(2 ** (sign * step / _GAIN_STEPS_PER_DOUBLING), 3) for step in steps]
        # The factor that decides whether the margin is thin must be among those that can be found.
        values = sorted({*factors, 1 + sign * USUAL_GAIN_ERROR}, reverse=sign < 0)
        return furthest(ACTUATOR_GAIN, margins.by_gain, values, factors[:: _GAIN_STEPS_PER_DOUBLING // 2][1:])

    margins.gain = (gain_margin(-1), gain_margin(1))
    doublings = sorted({2**power for power in range(longest_dead_time.bit_length())} | {longest_dead_time})
    margins.dead_time = int(furthest(DEAD_TIME, margins.by_dead_time, range(longest_dead_time + 1), doublings))
    return margins
