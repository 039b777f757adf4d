"""One run of another library, until it reaches a target or a time cap. Runs in the peers' own environment.

python utils/benchmarks/peer_run.py CONTENDER ENV SEED TARGET CAP_SECONDS OUR_SETTINGS_AS_JSON
"""

import json
import os
import sys
import time
from typing import Any

# Published settings are those of rl-baselines3-zoo's hyperparams/{sac,tqc,ppo}.yml, without gSDE, which SBX lacks.
# The lander's rate falls over 500,000 steps there, and is held here: no capped run gets a tenth as far.
_BOX2D = {"learning_rate": 7.3e-4, "learning_starts": 10_000, "policy_kwargs": {"net_arch": [400, 300]}}
_WALKER = {**_BOX2D, "buffer_size": 300_000, "gamma": 0.98, "tau": 0.02, "train_freq": 64, "gradient_steps": 64}
OFF_POLICY: dict[str, dict[str, Any]] = {
    "Pendulum-v1": {"learning_rate": 1e-3},
    "LunarLanderContinuous-v3": {**_BOX2D, "tau": 0.01},
    "BipedalWalker-v3": _WALKER,
}
_LANDER = {"n_envs": 16, "n_steps": 1024, "gae_lambda": 0.98, "gamma": 0.999, "n_epochs": 4, "ent_coef": 0.01}
PPO: dict[str, dict[str, Any]] = {
    "Pendulum-v1": {
        "n_envs": 4,
        "n_steps": 1024,
        "gamma": 0.9,
        "learning_rate": 1e-3,
        "use_sde": True,
        "sde_sample_freq": 4,
    },
    "LunarLanderContinuous-v3": _LANDER,
    "BipedalWalker-v3": {"n_envs": 32, "n_steps": 2048, "gamma": 0.999, "clip_range": 0.18, "normalize": True},
}
# Above any published score. Long episodes make evaluation slow, so it ends when even these could not lift the mean.
BEST_RETURN = {"BipedalWalker-v3": 350}


def make_model(contender: str, env_id: str, seed: int, ours: dict[str, Any]) -> Any:
    import gymnasium
    import numpy as np
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    def envs(count: int) -> Any:
        return make_vec_env(lambda: gymnasium.make(env_id), count, seed)  # by id, it would set a render mode

    if contender.startswith("sb3-"):
        import stable_baselines3
        import torch
        from stable_baselines3.common.noise import NormalActionNoise

        torch.set_num_threads(1)  # quicker than 2 for networks this small
        if contender == "sb3-td3":
            env = envs(1)
            noise = NormalActionNoise(*(np.full(env.action_space.shape, value) for value in (0.0, 0.1)))
            as_ours = {"batch_size": 100, "learning_starts": 1000, "policy_kwargs": {"net_arch": [ours["width"]] * 2}}
            return stable_baselines3.TD3("MlpPolicy", env, action_noise=noise, seed=seed, **as_ours)
        if contender == "sb3-ppo-default":
            return stable_baselines3.PPO("MlpPolicy", envs(1), seed=seed)
        options = dict(PPO[env_id])
        env = envs(options.pop("n_envs"))
        env = VecNormalize(env, gamma=options["gamma"]) if options.pop("normalize", False) else env
        return stable_baselines3.PPO("MlpPolicy", env, seed=seed, **options)
    import sbx

    if contender != "sbx-sac-our-size":
        return {"sbx-sac": sbx.SAC, "sbx-tqc": sbx.TQC}[contender](
            "MlpPolicy", envs(1), seed=seed, **OFF_POLICY[env_id]
        )
    # Several environments and updates at a time, as we have, which is also the quickest way to run SBX.
    count, updates = 8, 8
    return sbx.SAC(
        "MlpPolicy",
        envs(count),
        seed=seed,
        policy_kwargs={"net_arch": [ours["width"]] * 2},
        batch_size=ours["BATCH_SIZE"],
        n_steps=ours["N_STEP_RETURNS"],
        train_freq=round(updates * ours["ENV_STEPS_PER_UPDATE"] / count),
        gradient_steps=updates,
        learning_rate=ours["CRITIC_LEARNING_RATE"],
        tau=ours["TAU"],
        learning_starts=1000,
    )


def main(contender: str, env_id: str, seed: int, target: float, cap: float, ours: dict[str, Any]) -> None:
    import numpy as np
    from stable_baselines3.common.env_util import make_vec_env

    started, model = float(os.environ["STARTED"]), make_model(contender, env_id, seed, ours)
    import gymnasium

    judges = [make_vec_env(lambda: gymnasium.make(env_id), count, seed + 1000 + count) for count in (2, 8)]
    clock = {"evaluating": 0.0, "last": 0.0}

    def returns(judge: Any) -> list[float]:
        observations, totals, playing = judge.reset(), np.zeros(judge.num_envs), np.ones(judge.num_envs, bool)
        while playing.any():
            if normaliser := model.get_vec_normalize_env():
                observations = normaliser.normalize_obs(observations)
            observations, rewards, ended, _ = judge.step(model.predict(observations, deterministic=True)[0])
            totals += rewards * playing
            playing &= ~ended
        return list(totals)

    def mean_return() -> float:
        first = returns(judges[0])
        hopeless = sum(first) + 8 * BEST_RETURN.get(env_id, np.inf) < 10 * target
        return float(np.mean(first if hopeless else first + returns(judges[1])))

    def on_step(*context: Any) -> bool:
        now = time.time()
        seconds, updates = now - started - clock["evaluating"], model._n_updates
        changed = updates != clock.get("updates", 0) and seconds - clock["last"] >= max(1, cap / 60, seconds / 30)
        if not changed and seconds < cap:
            return True
        score = mean_return()
        reached = score >= target
        clock.update(evaluating=clock["evaluating"] + time.time() - now, last=seconds, updates=updates)
        if reached or seconds >= cap:
            outcome = {"seconds": round(seconds, 1), "reached": reached, "env_steps": model.num_timesteps}
            print(json.dumps({**outcome, "last_return": round(score, 1)}))
        return not reached and seconds < cap

    model.learn(10**8, callback=on_step)


def main_of_rltools(env_id: str, seed: int, target: float, cap: float) -> None:
    """Its SAC as it comes, with room for a long run. The first use of a task compiles it, which is reported apart."""
    import gymnasium
    import numpy as np
    import rltools

    def make() -> Any:
        env = gymnasium.wrappers.RescaleAction(gymnasium.make(env_id), np.float32(-1), np.float32(1))
        env.reset(seed=seed)
        return env

    def play(episode: int) -> float:
        (observation, _), total, over = judge.reset(seed=seed + 1000 + episode), 0.0, False
        while not over:
            observation, reward, *ends, _ = judge.step(np.float32(state.action(observation)))
            total, over = total + reward, any(ends)
        return total

    started, judge = float(os.environ["STARTED"]), make()
    name, limit = "".join(filter(str.isalnum, env_id)), judge.spec.max_episode_steps
    before = time.time()
    sac = rltools.SAC(make, enable_evaluation=False, interface_name=name, STEP_LIMIT=300_000, EPISODE_STEP_LIMIT=limit)
    compiling = time.time() - before
    started += compiling if compiling > 3 else 0
    state, steps, chunk = sac.State(seed), 0, 500
    while True:
        for _ in range(chunk):
            state.step()
        steps, now = steps + chunk, time.time()
        score, seconds = float(np.mean([play(episode) for episode in range(10)])), now - started
        started, chunk = started + time.time() - now, max(chunk, steps // 15)
        if score >= target or seconds >= cap:
            outcome = {"seconds": round(seconds, 1), "reached": score >= target, "env_steps": steps}
            print(json.dumps({**outcome, "last_return": round(score, 1), "compiling": round(compiling, 1)}))
            return


if __name__ == "__main__":
    name, env_name, *numbers, settings = sys.argv[1:]
    race = (env_name, int(numbers[0]), float(numbers[1]), float(numbers[2]))
    if name == "rltools-sac":
        main_of_rltools(*race)
    else:
        main(name, *race, json.loads(settings))
