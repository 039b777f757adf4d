"""Tuning PI loops on a simulator: step tests, a design on their linear model, and a check on the simulator itself."""

import time
from collections.abc import Sequence

import numpy as np
from scipy import optimize

from d4pg.acting.episodes import finish
from d4pg.control import design
from d4pg.control.experiments import Experiments, Recording
from d4pg.control.pairing import Pairing, pairings
from d4pg.control.pi import PiController
from d4pg.envs.simulator import Progress
from d4pg.errors import Refusal
from d4pg.policy.preprocessing import PidGains

_FIRST_SEED = 3 * 2**30  # above those of training and evaluation
_STEPS_OF_EPISODES = 2400  # the design is made on about so many steps, of 3 to 24 episodes
_STEP_TESTS = 3  # for each actuator
_FEWEST_STEPS = 4
_RUNAWAY = 300.0  # in set-point ranges; past it, rounding hides an unstable plant's response to the actuators
_MODEL_TOLERANCE = 1.15  # the factor by which the simulator's error may differ from the model's
_SPARE_ACTUATORS_MUST_SAVE = 0.03  # of the error
_SEARCH_STEPS, _FEWEST_TRIALS = 30_000, 12  # of the search on the simulator itself
_COMPUTING_SECONDS = 120.0


class Tuner:
    def __init__(self, experiments: Experiments, seed: int) -> None:
        self._experiments, self._first_seed = experiments, _FIRST_SEED + seed % 2**20 * 32

    def tune(self) -> Progress[PiController]:
        """Yields as a worker's job does. Raises Refusal if no loop can be paired."""
        experiments, started = self._experiments, time.monotonic()
        held = yield from self._held_episodes()
        self._seeds, self._scales = list(held), _scales(list(held.values()))
        responses = yield from experiments.step_responses({seed: held[seed] for seed in self._seeds[:_STEP_TESTS]})
        self._seconds_per_step = (time.monotonic() - started) / experiments.steps_taken
        responses = responses[: self._usable_rows(list(held.values()), responses)]
        stride = experiments.task.preprocessing.action_repeat // experiments.hold
        best, least_error = None, np.inf
        for pairing in pairings(responses / self._scales[:, None]):
            gains, played = yield from self._tune_paired(pairing, self._model(pairing, list(held.values()), responses))
            error = self._error(played, pairing)
            if best is None or error < least_error * (1 - _SPARE_ACTUATORS_MUST_SAVE):
                best, least_error = (
                    PiController(experiments.task, gains, _travel(played, stride), experiments.hold),
                    error,
                )
        if best is None:
            raise Refusal("No PI can be tuned, since no actuator moves a signal of TRACKING. Check its pairs.")
        return best

    def _tune_paired(self, pairing: Pairing, model: design.LinearLoops) -> Progress[tuple[PidGains, list[Recording]]]:
        """Returns the gains, and the episodes that they played on the simulator."""
        yield _COMPUTING_SECONDS
        tuning = design.design(model)
        played = yield from self._play(_gains(pairing, tuning), self._seeds)
        error, predicted = self._error(played, pairing), model.performance(tuning[None]).error[0]
        if not predicted / _MODEL_TOLERANCE <= error <= predicted * _MODEL_TOLERANCE:
            most_steps = self._experiments.most_steps  # which a better tuning may reach where this one failed
            episode_steps = max(most_steps if each.failed else len(each.positions) for each in played)
            # SciPy's search cannot yield, so it asks for its time beforehand.
            steps = 2 * _SEARCH_STEPS + 100 * most_steps
            yield _COMPUTING_SECONDS + 2 * steps * self._experiments.hold * self._seconds_per_step
            tuning = self._search_on_simulator(pairing, [tuning, design.by_rule(model)], episode_steps)
            played = yield from self._play(_gains(pairing, tuning), self._seeds)
        return _gains(pairing, tuning), played

    def _held_episodes(self) -> Progress[dict[int, Recording]]:
        held: dict[int, Recording] = {}
        steps = 0
        for seed in range(self._first_seed, self._first_seed + 24):
            recording = yield from self._experiments.record(seed)
            steps += len(recording.positions)
            if len(recording.positions) > _FEWEST_STEPS:
                held[seed] = recording
            if steps >= _STEPS_OF_EPISODES and len(held) >= 3:
                break
        if not held:
            raise _too_short()
        return held

    def _usable_rows(self, held: list[Recording], responses: np.ndarray) -> int:
        """How much of the recordings the model is made of: up to an episode's end, a runaway or a signal's bound."""
        rows = min(len(responses), *(len(recording.positions) for recording in held))
        if rows <= _FEWEST_STEPS:
            raise _too_short()
        measurements = np.stack([recording.measurements[:rows] for recording in held], 1)
        paths = np.concatenate([measurements - measurements[0], responses[:rows].transpose(0, 2, 1)], 1)
        drift = (np.abs(paths) / self._scales).max((1, 2))
        rows = int(np.sum(np.maximum.accumulate(drift) < _RUNAWAY))
        # A response vanishes again where its signal reaches a bound with and without the step, as a full tank's does.
        sizes = np.abs(responses[:rows]).max(2)
        has_vanished = sizes[-1] < 1e-3 * sizes.max(0)
        return max(min([rows, *sizes.argmax(0)[has_vanished]]), _FEWEST_STEPS + 1)

    def _model(self, pairing: Pairing, held: list[Recording], responses: np.ndarray) -> design.LinearLoops:
        """The actuators of one loop move together, so the model takes them as one."""
        (signals, directions), rows = pairing, len(responses)
        return design.LinearLoops(
            responses[:, signals] @ directions.T,
            np.stack([recording.measurements[:rows, signals] for recording in held], 1),
            np.stack([recording.set_points[:rows, signals] for recording in held], 1),
            np.array([directions @ recording.positions[0] for recording in held]) / np.abs(directions).sum(1),
            self._scales[signals],
        )

    def _play(self, gains: PidGains, seeds: list[int]) -> Progress[list[Recording]]:
        played = []
        for seed in seeds:
            played.append((yield from self._experiments.record(seed, gains)))
        return played

    def _error(self, played: list[Recording], pairing: Pairing) -> float:
        """The mean absolute scaled error. A step lost to a failure counts as 1, or as the last error if more."""
        total, steps = 0.0, 0
        for measurements, set_points, _, failed in played:
            errors = (np.abs(measurements[1:] - set_points[:-1]) / self._scales)[:, pairing.signals].mean(1)
            lost = (self._experiments.most_steps - len(errors)) * failed
            total, steps = total + errors.sum() + lost * errors[-1:].max(initial=1.0), steps + len(errors) + lost
        return total / steps

    def _search_on_simulator(self, pairing: Pairing, guesses: list[np.ndarray], episode_steps: int) -> np.ndarray:
        """For a plant that is far from linear: scales all loops' gains and times together, by Nelder and Mead's search.

        The margin is then kept by trial: twice the gain may at most double the cost.
        """
        seeds = self._seeds[: max(2, 600 // episode_steps)]

        def cost(tuning: np.ndarray) -> float:
            played = finish(self._play(_gains(pairing, tuning), seeds))
            # The travel factor penalises a limit cycle between the actuator's bounds, even where its error is small.
            return self._error(played, pairing) * (1 + _travel(played)) + 1e-12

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
        trials = max(_SEARCH_STEPS // (2 * len(seeds) * episode_steps), _FEWEST_TRIALS)
        options = {"initial_simplex": simplex, "maxfev": trials, "xatol": 0.15, "fatol": 0.02}
        bounds = [(-5, 5)] * factors
        found = optimize.minimize(robust_cost, simplex[0], method="Nelder-Mead", bounds=bounds, options=options)
        return _scaled(start, found.x)


def _scaled(tuning: np.ndarray, octaves: Sequence[float] | np.ndarray) -> np.ndarray:
    """The tuning with its first rows (gains, integral times and so on) multiplied by 2 ** `octaves`."""
    return tuning + np.log(2) * np.pad(octaves, (0, len(tuning) - len(octaves)))[:, None]


def _gains(pairing: Pairing, tuning: np.ndarray) -> PidGains:
    """An entry for each actuator that is in a loop."""
    loops, actuators = pairing.directions.nonzero()
    table = design.gain_table(tuning)[:, loops]
    table[:3] *= pairing.directions[loops, actuators]
    return PidGains(tuple(pairing.signals[loops].tolist()), tuple(actuators.tolist()), *map(tuple, table.tolist()))


def _scales(held: list[Recording]) -> np.ndarray:
    """For each signal, the range of its set-points; if they never change, its typical error early in an episode."""
    ranges = np.ptp(np.concatenate([recording.set_points for recording in held]), axis=0)
    early = [np.abs(each.measurements - each.set_points)[: len(each.positions) // 2].mean(0) for each in held]
    errors = np.median(early, 0)
    return np.where(ranges > 0, ranges, np.where(errors > 0, errors, 1.0))


def _travel(played: list[Recording], stride: int = 1) -> float:
    """The mean change of action over `stride` steps, in half ranges."""
    changes = np.concatenate([np.diff(recording.positions[1::stride], axis=0) for recording in played])
    return float(np.abs(changes).mean()) if changes.size else 0.0


def _too_short() -> Refusal:
    return Refusal(
        f"No PI can be tuned, since episodes end within {_FEWEST_STEPS} steps when the actuators are held. "
        "Give a controller of your own."
    )
