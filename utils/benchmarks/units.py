"""Steps until Pendulum is solved, in its own units and in others.

python -m utils.benchmarks units
"""

import tempfile
from pathlib import Path

import gymnasium
import numpy as np

import d4pg

SEEDS = (0, 1, 2)
VARIANTS: dict[str, dict[str, float]] = {
    "as it is": {},
    "rewards times 0.001": {"reward_gain": 0.001},
    "rewards times 1000": {"reward_gain": 1000},
    "observations times 1000, plus 100,000": {"observation_gain": 1000, "observation_offset": 100_000},
}


def pendulum(reward_gain: float = 1, observation_gain: float = 1, observation_offset: float = 0) -> gymnasium.Env:
    env = gymnasium.wrappers.TransformReward(gymnasium.make("Pendulum-v1"), lambda reward: float(reward) * reward_gain)
    space = gymnasium.spaces.Box(-np.inf, np.inf, (3,))
    return gymnasium.wrappers.TransformObservation(
        env, lambda seen: seen * observation_gain + observation_offset, space
    )


def steps_to_solve(units: dict[str, float], seed: int) -> int | None:
    target, solved = -200 * units.get("reward_gain", 1), []

    def go_on(row: dict) -> bool:
        if row["mean_return"] >= target:
            solved.append(row["env_steps"])
        return not solved

    with tempfile.TemporaryDirectory() as scratch:
        # In lockstep, so that the learner has kept up with the steps at every evaluation.
        settings = {"REPRODUCIBLE": True, "EVAL_EVERY": 500, "MAX_ENV_STEPS": 50_000, "RUN_DIR": Path(scratch, "run")}
        d4pg.train(ENV=pendulum, ENV_KWARGS=units, RANDOM_SEED=seed, on_evaluation=go_on, **settings)
    return solved[0] if solved else None


if __name__ == "__main__":
    for name, variant in VARIANTS.items():
        print(f"{name}: {[steps_to_solve(variant, seed) for seed in SEEDS]}", flush=True)
