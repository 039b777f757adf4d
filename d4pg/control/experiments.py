"""Episodes on a simulator from which PI loops are tuned: with the actuators held, stepped, or under control."""

from typing import NamedTuple

import numpy as np

from d4pg.control.pi import PiController
from d4pg.envs.adapter import AnyEnv
from d4pg.envs.simulator import Progress
from d4pg.errors import NonFinite
from d4pg.policy.preprocessing import PidGains
from d4pg.policy.task import Task

MOST_STEPS = 2000  # of an episode; the rest of a longer one is not played
_TEST_STEPS = (0.25, 1.0)  # in half ranges; the second is for an actuator with a wide dead band
_NO_LOOPS = PidGains((), (), (), (), (), ())


class Recording(NamedTuple):
    """One episode's signals. Measurements and set-points have a row for the reset, and one for each step."""

    measurements: np.ndarray  # [steps + 1, signals]
    set_points: np.ndarray  # [steps + 1, signals]
    positions: np.ndarray  # [steps + 1, actuators] in half ranges: where they stood, and then each action
    failed: bool  # it was ended by a trip, or by a number that is not finite


class Experiments:
    def __init__(self, env: AnyEnv, task: Task, hold: int) -> None:
        """Each action lasts for `hold` of the simulator's steps."""
        self._env, self.task, self.hold = env, task, hold
        given_limit = (task.preprocessing.max_episode_steps or 0) * task.preprocessing.action_repeat
        self.most_steps = min([MOST_STEPS, *(max(1, limit // hold) for limit in (env.limit, given_limit) if limit)])
        self.steps_taken = 0

    def record(self, seed: int, gains: PidGains = _NO_LOOPS, step: np.ndarray | float = 0.0) -> Progress[Recording]:
        """Plays an episode. Actuators in no loop are held; each first moves by its `step` towards its middle."""
        task, flatten = self.task, self.task.observer.vectors["vector"]
        controller = PiController(task, gains)
        observation, info = self._env.reset(seed)
        controller.reset(info.get("action") if isinstance(info, dict) else None)
        positions = [controller.position.copy()]
        controller.position -= np.copysign(step, controller.position)
        vectors, rewards, terminated, truncated = [np.zeros(flatten.shape)], list[float](), False, False
        try:
            vectors[0] = flatten(observation)
            while not (terminated or truncated) and len(rewards) < self.most_steps:
                controller.respond_to(vectors[-1])
                observation, reward, terminated, truncated = yield from self._hold(controller.position)
                vectors.append(flatten(observation))
                positions.append(controller.position.copy())
                rewards.append(reward)
            failed = terminated and len(rewards) < self.most_steps and self._looks_like_a_trip(rewards)
        except NonFinite:
            failed = True
        table = np.array(vectors, float)
        measurements = table[:, [signal.measurement for signal in task.tracked]]
        set_points = table[:, [signal.set_point for signal in task.tracked]]
        return Recording(measurements, set_points, np.array(positions), failed)

    def _looks_like_a_trip(self, rewards: list[float]) -> bool:
        """An early end on a bonus is a goal reached. With no declared time limit, any end may be the usual one."""
        return rewards[-1] <= float(np.mean(rewards)) or (rewards[-1] < 0 and self._env.limit is not None)

    def _hold(self, position: np.ndarray) -> Progress[tuple[object, float, bool, bool]]:
        """Returns the observation, reward, terminated and truncated of the last of the simulator's steps."""
        for _ in range(self.hold):
            action = self.task.actions.to_simulator(position[None])[0]
            observation, reward, terminated, truncated, _ = self._env.step(action)
            self.steps_taken += 1
            yield None
            if terminated or truncated:
                break
        return observation, np.asarray(reward).item(), terminated, truncated

    def step_responses(self, held: dict[int, Recording]) -> Progress[np.ndarray]:
        """The mean response [steps + 1, signals, actuators] to a step of one half range.

        `held` has an episode with still actuators for each of some seeds. Each test replays one of those, so the
        difference between the two is free of their noise and loads.
        """
        responses = []
        for actuator in range(self.task.actions.size):
            for size in _TEST_STEPS:
                response = yield from self._step_response(held, actuator, size)
                if response.any():
                    break
            responses.append(response)
        return _stacked(responses)

    def _step_response(self, held: dict[int, Recording], actuator: int, size: float) -> Progress[np.ndarray]:
        responses = []
        for seed, still in held.items():
            test = yield from self.record(seed, step=size * np.eye(self.task.actions.size)[actuator])
            difference = _stacked([test.measurements, -still.measurements]).sum(-1)
            responses.append((difference - difference[0]) / -np.copysign(size, test.positions[0, actuator]))
        return _stacked(responses).mean(-1)


def _stacked(series: list[np.ndarray]) -> np.ndarray:
    """Stacks the series along a new last axis, each cut to the length of the shortest."""
    rows = min(map(len, series))
    return np.stack([each[:rows] for each in series], -1)
