"""Steps and seconds to a target return: our PPO and TD3 beside Stable-Baselines3's. It runs what its file lacks.

python -m utils.benchmarks baselines [RACE ...] [--seeds 0 1 2]     the peers' environment is as for `peers`
python -m utils.benchmarks baselines --report
"""

import argparse
import itertools
from pathlib import Path
from typing import NamedTuple

from d4pg.files import Json
from utils.benchmarks import measuring, peers


class Race(NamedTuple):
    env: str
    target: float
    cap_seconds: float
    peer: str
    settings: Json


# PPO has each library's own defaults. TD3 has the same settings in both: its paper's, with narrower networks.
_PPO = {"ALGO": "PPO", "EVAL_EVERY": 4000}
_TD3 = {"ALGO": "TD3", "DENSE1_SIZE": 64, "DENSE2_SIZE": 64}
RACES = {
    "ppo-cartpole": Race("CartPole-v1", 475, 40, "sb3-ppo-default", _PPO),
    "ppo-acrobot": Race("Acrobot-v1", -100, 40, "sb3-ppo-default", _PPO),
    "ppo-inverted-pendulum": Race("InvertedPendulum-v5", 950, 40, "sb3-ppo-default", _PPO),
    "td3-pendulum": Race("Pendulum-v1", -200, 90, "sb3-td3", _TD3 | {"EVAL_EVERY": 500}),
    "td3-lander": Race("LunarLanderContinuous-v3", 0, 180, "sb3-td3", _TD3 | {"EVAL_EVERY": 2500}),
}


def run(race: Race, is_ours: bool, seed: int, python: Path) -> Json:
    if is_ours:
        return peers.run_ours(race.env, seed, race.target, race.cap_seconds, **race.settings)
    return peers.run_peer(python, race.peer, race.env, seed, race.target, race.cap_seconds, width=64)


def report(runs: list[Json]) -> None:
    print("| Race | Our steps | Their steps | Our seconds | Their seconds |\n" + "| --- " * 5 + "|")
    for name in RACES:
        own = sorted((run for run in runs if run["race"] == name), key=lambda run: run["seed"])
        cells = [
            "; ".join(f"{'' if run['reached'] else '>'}{run[key]:,.0f}" for run in own if run["ours"] == is_ours)
            for key, is_ours in itertools.product(("env_steps", "seconds"), (True, False))
        ]
        print(f"| {name} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("races", nargs="*", metavar="RACE", help=", ".join(RACES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--python", type=Path, default=Path(".peers/bin/python"))
    parser.add_argument("--output", type=Path, default=measuring.RESULTS / "baselines.jsonl")
    parser.add_argument("--report", action="store_true")
    options = parser.parse_args()
    done = {(own["race"], own["seed"], own["ours"]) for own in measuring.read_results(options.output)}
    for name, seed, is_ours in itertools.product(options.races or RACES, options.seeds, (True, False)):
        if not options.report and (name, seed, is_ours) not in done:
            outcome = run(RACES[name], is_ours, seed, options.python)
            measuring.append_result(options.output, {"race": name, "seed": seed, "ours": is_ours, **outcome})
    report(measuring.read_results(options.output))


if __name__ == "__main__":
    main()
