"""The controller "pi", and its tuning: step tests, a design on their linear model, and a check of the result."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import scipy  # which loads its optimisers on their first use, so only in the worker

from d4pg.acting.actors import ControllerActor
from d4pg.acting.evaluator import Evaluator, finish, play
from d4pg.config.settings import Settings
from d4pg.control import design
from d4pg.envs.simulator import Progress, Scenario, Simulators
from d4pg.envs.source import EnvSource
from d4pg.errors import Refusal
from d4pg.files import Json
from d4pg.policy.deployed import action_names
from d4pg.policy.preprocessing import Preprocessing
from d4pg.policy.task import Task
from d4pg.policy.tracking import Pid, PidGains
from d4pg.runtime.supervisor import local_workers

_MOST_SIGNALS = 32
_LONGEST_EPISODE = 100_000  # simulator steps; the rest is not played
_MODEL_STEPS = 2000  # a longer episode is sampled down to so many
_FEWEST_STEPS = 4
_FIRST_SEED = 3 * 2**30  # above those of training and evaluation
_STEPS_OF_EPISODES = 2400  # the design is made on about so many steps, of 3 to 24 episodes
_STEP_TESTS = 3  # for each actuator
_TEST_STEPS = (0.25, 1.0)  # in half ranges; the second is for an actuator with a wide dead band
_RUNAWAY = 300.0  # in set-point ranges; past it, rounding hides an unstable plant's response to the actuators
_MODEL_TOLERANCE = 1.15  # the factor by which the simulator's error may differ from the model's
_SPARE_ACTUATORS_MUST_SAVE = 0.03  # of the error
_SEARCH_STEPS = 30_000  # of the search on the simulator itself
_FEWEST_TRIALS = 12  # of that search
_COMPUTING_SECONDS = 120.0


@dataclass
class PiController:
    """Takes the simulator's observations and gives its actions. An actuator in no loop stays where it stood."""

    task: Task
    gains: PidGains
    travel: float = 0.0  # its mean change of action per step, in half ranges, on the episodes of its tuning
    hold: int = 1  # the simulator steps for which each action lasts
    sensitivity: float = 0.0  # its highest peak on the model of its tuning, or 0 if that is not known
    warnings: list[str] = field(default_factory=list)  # where its tuning fell short
    response_time: float = 0.0  # of its slowest loop on the model, in the policy's steps; it is not stored

    def __post_init__(self) -> None:
        tracked = [self.task.tracked[index] for index in self.gains.signals]
        self._measurements = np.array([signal.measurement for signal in tracked], int)
        self._set_points = np.array([signal.set_point for signal in tracked], int)
        self._actuators = np.array(self.gains.actuators, int)
        self._pid = Pid(self.gains.table())
        self.reset()

    def reset(self, action: object = None) -> None:
        """Starts from where the actuators stand, or else from the middle of their ranges."""
        actions = self.task.actions
        self.position = actions.position_from(actions.position_in({"action": action})[None])[0].astype(float)
        self._steps = 0

    def __call__(self, observation: object) -> Any:
        if self._steps % self.hold == 0:
            vector = self.task.observer.vectors["vector"](observation).astype(float)
            measured, set_points = vector[self._measurements], vector[self._set_points]
            if not self._steps:
                self._state = self._pid.start(self.position[self._actuators], measured)
            self.position[self._actuators], self._state = self._pid.step(measured, set_points, self._state)
        self._steps += 1
        return self.task.actions.to_simulator(self.position[None])[0]

    def __str__(self) -> str:
        """A line for each loop, in the standard form and the plant's units, and then the robustness that it has."""
        task, gains = self.task, self.gains
        lines = []
        top, middle = task.actions.to_numbers(np.array([[1.0], [0.0]]).repeat(task.actions.size, 1))
        step, unit = (self.hold * task.period, "s") if task.period else (self.hold, "steps")
        for loop, (signal, actuator) in enumerate(zip(gains.signals, gains.actuators, strict=True)):
            proportional, derivative, pole = gains.proportional[loop], gains.derivative[loop], gains.smoothing[loop]
            target = action_names(task)[actuator]
            line = f"{'PID' if derivative else 'PI'} from {task.tracked[signal].name} to {target}: "
            line += f"gain {proportional * (top - middle)[actuator]:.3g}, "
            line += f"integral time {proportional / gains.integral[loop] * step:.3g} {unit}"
            if derivative:
                line += f", derivative time {derivative / proportional * step:.3g} {unit}"
                line += f" through a filter of {pole / (1 - pole) * step:.3g} {unit}"
            lines.append(line)
        unpaired = [signal.name for index, signal in enumerate(task.tracked) if index not in gains.signals]
        lines += [f"No loop for {name}: no actuator is left that moves it" for name in unpaired]
        if self.sensitivity:
            lines.append(f"Peak sensitivity {self.sensitivity:.2f}, on the linear model of the step tests")
        return "\n".join([*lines, *(f"Warning: {warning}" for warning in self.warnings)])

    def to_json(self) -> Json:
        reached = {"sensitivity": self.sensitivity, "warnings": self.warnings}
        return {"gains": self.gains.to_json(), "travel": self.travel, "hold": self.hold, **reached}

    @classmethod
    def from_json(cls, stored: Json, task: Task) -> "PiController":
        """Raises LookupError, TypeError or ValueError for what no tuning of this task would give."""
        gains = PidGains.from_json(stored["gains"])
        reached = float(stored.get("sensitivity", 0)), list(map(str, stored.get("warnings", ())))
        return cls(task, gains, float(stored["travel"]), max(int(stored["hold"]), 1), *reached)


@dataclasses.dataclass(frozen=True)
class TunePi:
    """A job for the evaluator. Its result is a PiController, or the Refusal that says why there is none."""

    def run(self, simulators: Simulators, network: object) -> Progress[PiController | Refusal]:
        try:
            return (yield from Tuner(simulators).tune())
        except Refusal as refusal:
            return refusal


def tuned_pi(source: EnvSource, preprocessing: Preprocessing, timeout: float = Settings.AGENT_TIMEOUT) -> PiController:
    """Tunes loops that stand alone, in a worker process of its own. `timeout` is as AGENT_TIMEOUT."""
    standing_alone = dataclasses.replace(preprocessing, residual=None, pid=None)
    with local_workers({"the tuner": functools.partial(Evaluator, source, standing_alone, 0)}, timeout) as workers:
        (result,) = workers.run_jobs([TunePi()])
    if isinstance(result, Refusal):
        raise result
    return result


class _Recording(NamedTuple):
    """One episode, with a row for its reset and one for each action of the controller."""

    measurements: np.ndarray  # [steps + 1, signals]
    set_points: np.ndarray  # [steps + 1, signals]
    positions: np.ndarray  # [steps, actuators] in half ranges
    failed: bool  # it was ended by a trip, or by a number that is not finite


@dataclasses.dataclass
class _StepTest(PiController):
    """Has no loops. Each actuator moves towards its middle by its entry of `sizes`, in half ranges, and stays."""

    gains: PidGains = PidGains((), (), (), (), (), ())  # noqa: RUF009
    sizes: np.ndarray | float = 0.0

    def reset(self, action: object = None) -> None:
        super().reset(action)
        self.moves = -np.copysign(self.sizes, self.position)
        self._action = self.task.actions.to_simulator((self.position + self.moves)[None])[0]

    def __call__(self, observation: object) -> Any:
        return self._action


class Tuner:
    """Its steps are those of the controller. Its model takes one step for every `stride` of them."""

    def __init__(self, simulators: Simulators) -> None:
        task = self._task = simulators.task
        if not task.tracked:
            raise Refusal('"pi" needs to know the loops. Set TRACKING to each measured signal and its set-point.')
        if task.actions.choices:
            raise Refusal(f'"pi" needs continuous actions, and these are {task.action_space}. Give a controller.')
        if max(len(task.tracked), task.actions.size) > _MOST_SIGNALS:
            raise Refusal(f'"pi" takes at most {_MOST_SIGNALS} tracked signals and actuators. Give a controller.')
        self._simulators = simulators
        self._repeat = task.preprocessing.action_repeat
        # Under RESIDUAL the loops are part of the policy, which acts once in every ACTION_REPEAT steps.
        self._hold = self._repeat if task.preprocessing.residual is not None else 1
        limits = [simulators.envs[0].limit, simulators.limit and simulators.limit * self._repeat]
        self._episode_steps = min(filter(None, limits)) // self._hold
        self._played_steps = min(self._episode_steps, _LONGEST_EPISODE // self._hold)

    def tune(self) -> Progress[PiController]:
        """Yields as a worker's job does. Raises Refusal if no loop can be paired."""
        started = time.monotonic()
        held = yield from self._held_episodes()
        self._seconds_per_step = (time.monotonic() - started) / sum(len(each.positions) for each in held.values())
        self._scales = _scales(list(held.values()))
        responses = []
        for actuator in range(self._task.actions.size):
            responses.append((yield from self._step_response(held, actuator)))
        modelled = self._choose_rows(held, _stacked(responses))
        best, least_error = None, np.inf
        for pairing in design.pairings(modelled / self._scales[:, None]):
            pi, error = yield from self._tune_paired(pairing, self._model(pairing, held, modelled))
            if best is None or error < least_error * (1 - _SPARE_ACTUATORS_MUST_SAVE):
                best, least_error = pi, error
        if best is None:
            raise Refusal("No PI can be tuned, since no actuator moves a signal of TRACKING. Check its pairs.")
        return best

    def _record(self, seed: int, controller: PiController) -> Progress[_Recording]:
        simulators, tracked = self._simulators, self._task.tracked
        actor = ControllerActor(lambda: controller)
        steps = math.ceil(self._played_steps * self._hold / self._repeat)
        ended: list[int] = []  # the index of the environment that played it, whose last frame is not in the trace
        (episode,) = yield from play(
            simulators, actor, [Scenario(seed)], True, steps, watch=lambda step: ended.extend(step.episodes)
        )
        simulators.warnings.clear()  # a trial that blows up is no news to the user
        frames = simulators.frames["vector"][ended]
        positions = np.zeros((0, self._task.actions.size))
        if trace := episode.trace:
            frames = np.vstack([trace.observations[:, : frames.shape[1]], frames])
            positions = simulators.actions.from_numbers(trace.actions)
        frames = frames[: -1 if episode.failed else None : self._hold].astype(float)
        measurements = frames[:, [signal.measurement for signal in tracked]]
        set_points = frames[:, [signal.set_point for signal in tracked]]
        return _Recording(measurements, set_points, positions[:: self._hold], episode.failed or bool(episode.tripped))

    def _held_episodes(self) -> Progress[dict[int, _Recording]]:
        """Episodes with the actuators still, by their seeds."""
        held: dict[int, _Recording] = {}
        steps = 0
        for seed in range(_FIRST_SEED, _FIRST_SEED + 24):
            recording = yield from self._record(seed, _StepTest(self._task))
            steps += len(recording.measurements)
            if len(recording.measurements) > _FEWEST_STEPS:
                held[seed] = recording
            if steps >= _STEPS_OF_EPISODES and len(held) >= 3:
                break
        if not held:
            raise _too_short()
        return held

    def _step_response(self, held: dict[int, _Recording], actuator: int) -> Progress[np.ndarray]:
        """[steps + 1, signals] for one half range. Each test replays a held episode, so its noise and loads cancel."""
        for size in _TEST_STEPS:
            test = _StepTest(self._task, sizes=size * np.eye(self._task.actions.size)[actuator])
            responses = []
            for seed in list(held)[:_STEP_TESTS]:
                stepped = yield from self._record(seed, test)
                difference = _stacked([stepped.measurements, -held[seed].measurements]).sum(-1)
                responses.append((difference - difference[:1]) / test.moves[actuator])
            if (response := _stacked(responses).mean(-1)).any():
                break
        return response

    def _choose_rows(self, held: dict[int, _Recording], responses: np.ndarray) -> np.ndarray:
        """Chooses the rows of each episode that the model is made of, and returns those of the step responses."""
        rows = min(len(responses), *(len(recording.measurements) for recording in held.values()))
        if rows <= _FEWEST_STEPS:
            raise _too_short()
        measurements = np.stack([recording.measurements[:rows] for recording in held.values()], 1)
        paths = np.concatenate([measurements - measurements[0], responses[:rows].transpose(0, 2, 1)], 1)
        drift = (np.abs(paths) / self._scales).max((1, 2))
        rows = int(np.sum(np.maximum.accumulate(drift) < _RUNAWAY))
        # A response vanishes again where its signal reaches a bound with and without the step, as a full tank's does.
        sizes = np.abs(responses[:rows]).max(2)
        has_vanished = sizes[-1] < 1e-3 * sizes.max(0)
        steps = max(min([rows, *sizes.argmax(0)[has_vanished]]) - 1, _FEWEST_STEPS)

        # A long episode is sampled down, as long as the quickest response still takes ten samples to rise halfway.
        rise = (sizes >= sizes.max(0) / 2).argmax(0)[sizes.any(0)].min(initial=steps)
        self._stride = max(1, min(math.ceil(steps / _MODEL_STEPS), rise // 10))
        length = _MODEL_STEPS * self._stride
        self._rows = dict.fromkeys(held, slice(0, self._played_steps + 1, self._stride))
        if steps > length:  # only a part fits, which begins just before the loop first has something to do
            for seed, recording in held.items():
                is_off = (np.abs(recording.measurements - recording.set_points) > 0.1 * self._scales).any(1)
                start = int(np.clip(is_off.argmax() - length // 10, 0, steps - length))
                self._rows[seed] = slice(start, start + length + 1, self._stride)
        return responses[: min(steps, length) + 1 : self._stride]

    def _model(self, pairing: design.Pairing, held: dict[int, _Recording], responses: np.ndarray) -> design.LinearLoops:
        """The actuators of one loop move together, so the model takes them as one."""
        signals, directions = pairing
        count = len(responses)
        return design.LinearLoops(
            responses[:, signals] @ directions.T,
            np.stack([held[seed].measurements[rows][:count, signals] for seed, rows in self._rows.items()], 1),
            np.stack([held[seed].set_points[rows][:count, signals] for seed, rows in self._rows.items()], 1),
            np.array([directions @ each.positions[0] for each in held.values()]) / np.abs(directions).sum(1),
            self._scales[signals],
        )

    def _tune_paired(self, pairing: design.Pairing, model: design.LinearLoops) -> Progress[tuple[PiController, float]]:
        """Returns the loops, and their error on the simulator."""
        yield _COMPUTING_SECONDS
        tuning = design.design(model)
        error, played = yield from self._try(pairing, tuning, list(self._rows))
        if not error / _MODEL_TOLERANCE <= model.performance(tuning[None]).error[0] <= _MODEL_TOLERANCE * error:
            # A better tuning may reach the time limit where this one failed.
            steps = max(self._played_steps if each.failed else len(each.measurements) for each in played)
            # SciPy's search cannot yield, so it asks for its time beforehand.
            yield _COMPUTING_SECONDS + 4 * (2 * _SEARCH_STEPS + 100 * self._played_steps) * self._seconds_per_step
            seeds = list(self._rows)[: max(2, 600 // steps)]

            def cost(tuning: np.ndarray) -> float:
                error, played = finish(self._try(pairing, tuning, seeds))
                # The travel penalises a limit cycle between the actuator's bounds, even where its error is small.
                return error * (1 + _travel(played)) + 1e-12

            trials = max(_SEARCH_STEPS // (2 * len(seeds) * steps), _FEWEST_TRIALS)
            tuning = _search_by_trial(cost, [tuning, design.by_rule(model)], trials)
            error, played = yield from self._try(pairing, tuning, list(self._rows))
        pi = self._controller(pairing, tuning)
        pi.travel = _travel(played, self._repeat // self._hold)
        modelled = model.performance(tuning[None])
        pi.sensitivity = float(modelled.sensitivity.max())
        pi.response_time = float(modelled.response_time.max()) * self._stride * self._hold / self._repeat
        if pi.sensitivity > 1.025 * design.MOST_SENSITIVITY:
            pi.warnings.append(
                f"The peak sensitivity of pi is {pi.sensitivity:.3g}, and not under {design.MOST_SENSITIVITY}, so its "
                "margins may be thin. The plant may be unstable or far from linear, or its loops strongly coupled."
            )
        seen = min(self._played_steps, _MODEL_STEPS * self._stride)
        if model.steps == seen // self._stride and seen < self._episode_steps:
            pi.warnings.append(f"pi was tuned on only {seen:,} steps of each episode. Shorter ones would suit it.")
        return pi, error

    def _controller(self, pairing: design.Pairing, tuning: np.ndarray) -> PiController:
        """It has an entry for each actuator that is in a loop. The tuning's times are in the model's steps."""
        loops, actuators = pairing.directions.nonzero()
        table = design.gain_table(tuning, self._stride)[:, loops]
        table[:3] *= pairing.directions[loops, actuators]
        gains = PidGains(tuple(pairing.signals[loops].tolist()), tuple(actuators.tolist()), *map(tuple, table.tolist()))
        return PiController(self._task, gains, hold=self._hold)

    def _try(
        self, pairing: design.Pairing, tuning: np.ndarray, seeds: list[int]
    ) -> Progress[tuple[float, list[_Recording]]]:
        """Returns the mean absolute scaled error, and the recordings. A step lost to a failure counts as 1 or more."""
        played, errors = [], []
        for seed in seeds:
            played.append(each := (yield from self._record(seed, self._controller(pairing, tuning))))
            rows = self._rows[seed]
            offsets = np.abs(each.measurements[rows][1:] - each.set_points[rows][:-1]) / self._scales
            found = offsets[:, pairing.signals].mean(1)
            lost = len(range(rows.start, rows.stop, rows.step)) - 1 - len(found) if each.failed else 0
            errors += [found, np.full(max(lost, 0), found[-1:].max(initial=1.0))]
        return float(np.concatenate(errors).mean()), played


def _search_by_trial(cost: Callable[[np.ndarray], float], guesses: list[np.ndarray], trials: int) -> np.ndarray:
    """For a plant that is far from linear: scales all loops' gains and times together, by Nelder and Mead's search.

    The margin is then kept by trial: twice the gain may at most double the cost.
    """

    def scan(guess: np.ndarray) -> tuple[float, np.ndarray]:
        """The best robust cost and tuning over gains an octave apart, so that each doubled gain is a trial too."""
        tunings = [_scaled(guess, [octaves]) for octaves in range(-4, 5)]
        costs = np.array([cost(tuning) for tuning in tunings])
        robust_costs = np.maximum(costs[:-1], costs[1:] / 2)
        return robust_costs.min(), tunings[robust_costs.argmin()]

    _, start = min(map(scan, guesses), key=lambda cost_and_tuning: cost_and_tuning[0])

    def robust_cost(octaves: np.ndarray) -> float:
        tuning = _scaled(start, octaves)
        return float(np.log(max(cost(tuning), cost(_scaled(tuning, [1])) / 2)))

    factors = min(len(start), 3)
    simplex = 0.7 * np.eye(factors + 1, factors, -1)
    options = {"initial_simplex": simplex, "maxfev": trials, "xatol": 0.15, "fatol": 0.02}
    bounds = [(-5, 5)] * factors
    found = scipy.optimize.minimize(robust_cost, simplex[0], method="Nelder-Mead", bounds=bounds, options=options)
    return _scaled(start, found.x)


def _scaled(tuning: np.ndarray, octaves: Sequence[float] | np.ndarray) -> np.ndarray:
    """The tuning with its first rows (gains, integral times and so on) multiplied by 2 ** `octaves`."""
    return tuning + np.log(2) * np.pad(octaves, (0, len(tuning) - len(octaves)))[:, None]


def _scales(held: list[_Recording]) -> np.ndarray:
    """For each signal, the range of its set-points; if they never change, its typical error early in an episode."""
    ranges = np.ptp(np.concatenate([recording.set_points for recording in held]), axis=0)
    early = [np.abs(each.measurements - each.set_points)[: len(each.measurements) // 2].mean(0) for each in held]
    errors = np.median(early, 0)
    return np.where(ranges > 0, ranges, np.where(errors > 0, errors, 1.0))


def _travel(played: list[_Recording], stride: int = 1) -> float:
    """The mean change of action over `stride` steps, in half ranges."""
    changes = np.concatenate([np.diff(recording.positions[::stride], axis=0) for recording in played])
    return float(np.abs(changes).mean()) if changes.size else 0.0


def _too_short() -> Refusal:
    return Refusal(
        f"No PI can be tuned, since episodes end within {_FEWEST_STEPS} steps when the actuators are held. "
        "Give a controller of your own."
    )


def _stacked(series: list[np.ndarray]) -> np.ndarray:
    """Stacks the series along a new last axis, each cut to the length of the shortest."""
    rows = min(map(len, series))
    return np.stack([each[:rows] for each in series], -1)
