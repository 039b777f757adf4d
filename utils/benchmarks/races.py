"""Seconds to a target return: D4PG beside our PPO on discrete tasks, and on a simulator that waits.

python -m utils.benchmarks races [NAME ...]
"""

import sys

from utils.benchmarks import measuring, peers, tasks

RESULTS = measuring.RESULTS / "races.jsonl"
CAP_SECONDS = 75
RACES = {
    "cartpole": ("CartPole-v1", 475, ("D4PG", "PPO")),
    "acrobot": ("Acrobot-v1", -90, ("D4PG", "PPO")),
    "lander-discrete": ("LunarLander-v3", 250, ("D4PG", "PPO")),
    "waiting": (f"{tasks.__file__}:Waiting", 200, ("D4PG",)),
}

if __name__ == "__main__":
    done = {(own["race"], own["algo"], own["seed"]) for own in measuring.read_results(RESULTS)}
    for name in sys.argv[1:] or RACES:
        env, target, algos = RACES[name]
        for seed in range(3):
            for algo in (algo for algo in algos if (name, algo, seed) not in done):
                outcome = peers.run_ours(env, seed, target, CAP_SECONDS, ALGO=algo)
                measuring.append_result(RESULTS, {"race": name, "algo": algo, "seed": seed, **outcome})
