"""CartPole with its velocities hidden: a task that needs memory.

python train.py ENV=utils/blind_cartpole.py:make ALGO=PPO RECURRENT=True
"""

import gymnasium

POSITIONS = [0, 2]  # of the cart and the pole


def make(render_mode: str | None = None) -> gymnasium.Env:
    env = gymnasium.make("CartPole-v1", render_mode=render_mode)
    space = gymnasium.spaces.Box(-5, 5, (len(POSITIONS),))
    return gymnasium.wrappers.TransformObservation(env, lambda observation: observation[POSITIONS], space)
