"""PPO's steps a second on 256 CartPoles in NumPy, in turns with Stable-Baselines3 at the same settings.

python -m utils.benchmarks vector [PEERS_PYTHON]
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium

ENVS, LENGTH, BATCH, EPOCHS, ROLLOUTS = 256, 32, 1024, 4, 80
STEPS = ENVS * LENGTH * ROLLOUTS


def make() -> Any:
    return gymnasium.make_vec("CartPole-v1", ENVS, vectorization_mode="vector_entry_point")


def ours(seed: int) -> float:
    """From the first evaluation to the last, which leaves out the start."""
    from utils.benchmarks import measuring

    settings = {"ROLLOUT_STEPS": ENVS * LENGTH, "BATCH_SIZE": BATCH, "NUM_EPOCHS": EPOCHS, "NUM_AGENTS": 1}
    settings |= {"MAX_ENV_STEPS": STEPS, "EVAL_EVERY": STEPS // 4, "NUM_EPS_EVAL": 1, "RANDOM_SEED": seed}
    with tempfile.TemporaryDirectory() as scratch:
        measuring.train(Path(scratch, "run"), ENV=f"{Path(__file__).resolve()}:make", ALGO="PPO", **settings)
        first, *_, last = measuring.evaluations(Path(scratch, "run"))
    return (last["env_steps"] - first["env_steps"]) / (last["seconds"] - first["seconds"])


def theirs(seed: int) -> float:
    """Through the thinnest adapter, which counts a step that only resets as a step."""
    import stable_baselines3
    import torch
    from stable_baselines3.common.vec_env import VecEnv

    env, infos = make(), [dict[str, Any]() for _ in range(ENVS)]

    class Adapter(VecEnv):
        def reset(self) -> Any:
            return env.reset(seed=seed)[0]

        def step(self, actions: Any) -> tuple:
            observations, rewards, terminated, truncated, _ = env.step(actions)
            return observations, rewards, terminated | truncated, infos

        def get_attr(self, *arguments: Any) -> list:
            return [None] * ENVS

    Adapter.__abstractmethods__ = frozenset()
    torch.set_num_threads(1)
    adapter = Adapter(ENVS, env.single_observation_space, env.single_action_space)
    model = stable_baselines3.PPO("MlpPolicy", adapter, n_steps=LENGTH, batch_size=BATCH, n_epochs=EPOCHS, seed=seed)
    model.learn(ENVS * LENGTH)
    started = time.monotonic()
    model.learn(STEPS // 2)
    return STEPS // 2 / (time.monotonic() - started)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--theirs"]:
        print(theirs(int(sys.argv[2])))
    else:
        for number in range(3):
            python = sys.argv[1] if sys.argv[1:] else ".peers/bin/python"
            peer = float(subprocess.check_output([python, __file__, "--theirs", str(number)]))
            print(f"seed {number}: ours {ours(number):,.0f} steps/s, Stable-Baselines3 {peer:,.0f}", flush=True)
