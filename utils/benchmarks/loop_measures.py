"""Measures of any controller on a Loop, taken in this process. A controller is as `load_policy` gives one."""

from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

import d4pg
from d4pg.acting.evaluator import finish
from d4pg.control.pi import PiController, Tuner
from d4pg.control.plants.loop import Conditions
from d4pg.envs.adapter import AnyEnv
from d4pg.envs.simulator import Simulators
from d4pg.policy.preprocessing import Preprocessing

_SETTLING_EPISODES = 3  # how long the offset has to vanish, in lengths of an episode


class Score(NamedTuple):
    error: float  # the mean absolute error of a step, over the set-points' range
    travel: float  # the mean change of action of a step, in half ranges
    broke_limit: float  # the share of episodes


def tuned(simulator: Any, **preprocessing: Any) -> PiController:
    """The controller "pi" for a Loop, or for another simulator with its `tracking`."""
    return finish(Tuner(Simulators(lambda *_: AnyEnv(simulator), Preprocessing(**preprocessing))).tune())


def score(loop: d4pg.Loop, controller: Any, seeds: Iterable[int], gain: float = 1.0, dead_time: int = 0) -> Score:
    """As in RANDOMISE, `gain` acts about where the actuators start, and `dead_time` is in steps."""
    errors, travels, broke = [], [], []
    for seed in seeds:
        observation, info = loop.reset(seed=seed)
        start, actions, infos = info["action"], [], []
        controller.reset(action=start)
        pipe = deque([start] * dead_time)
        for _ in range(loop.max_episode_steps):
            actions.append(controller(observation))
            pipe.append(start + gain * (actions[-1] - start))
            observation, reward, _, _, info = loop.step(pipe.popleft())
            errors.append(-reward)
            infos.append(info)
        travels.append(np.mean(np.abs(np.diff(actions, axis=0)) / loop.ports.half_range))
        broke.append(not all(map(loop.within_limits, infos)))
    return Score(float(np.mean(errors)), float(np.mean(travels)), float(np.mean(broke)))


def offset(quiet: d4pg.Loop, controller: Any, beyond: float | None = None) -> float:
    """The largest error that lasts after a step of the loads, over its set-point's range, on a loop without noise.

    The set-points stay in the middle of their range, or first step to this share of the range `beyond` its top.
    """
    steps, (set_points, loads) = quiet.max_episode_steps, quiet.nominal
    if beyond is not None:
        set_points = set_points + (0.5 + beyond) * quiet.ports.spans
    schedule = {0: quiet.nominal, 1: Conditions(set_points, loads)}
    schedule[steps // 2] = Conditions(set_points, quiet.ports.load_ranges[1])
    observation, info = quiet.reset(seed=0, options={"schedule": schedule})
    controller.reset(action=info["action"])
    errors = []
    for _ in range(steps // 2 + _SETTLING_EPISODES * steps):
        observation = quiet.step(controller(observation))[0]
        errors.append(np.concatenate([observation[name] for name in quiet.tracking]) - set_points)
    return float(np.max(np.abs(errors[-steps // 4 :]) / quiet.ports.spans))


def first_move(quiet: d4pg.Loop, controller: Any, seeds: Iterable[int]) -> float:
    """The largest move on taking over at rest, over the actuator's range."""
    moves = []
    for seed in seeds:
        observation, info = quiet.reset(seed=seed)
        controller.reset(action=info["action"])
        moves.append(np.abs(controller(observation) - info["action"]) / (2 * quiet.ports.half_range))
    return float(np.max(moves))
