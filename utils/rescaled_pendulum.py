"""Pendulum in other units, to show that they do not matter.

python train.py ENV=utils/rescaled_pendulum.py:make "ENV_KWARGS={'reward_gain': 1000}"
"""

import gymnasium
import numpy as np


def make(reward_gain: float = 1, observation_gain: float = 1, observation_offset: float = 0) -> gymnasium.Env:
    env = gymnasium.wrappers.TransformReward(gymnasium.make("Pendulum-v1"), lambda reward: float(reward) * reward_gain)
    space = gymnasium.spaces.Box(-np.inf, np.inf, (3,))
    return gymnasium.wrappers.TransformObservation(
        env, lambda seen: seen * observation_gain + observation_offset, space
    )
