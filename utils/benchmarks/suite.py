"""The plants and tasks by which D4PG's defaults are judged. It runs what is not yet in its file.

python -m utils.benchmarks suite [GROUP_OR_CASE ...] [--seeds 0 1 2] [--jobs 2] [--set NAME=VALUE ...]
python -m utils.benchmarks suite --report
"""

import argparse
import itertools
import statistics
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from d4pg.config.params_file import parse_assignments
from d4pg.files import Json
from d4pg.runs.folder import read_json
from utils.benchmarks import measuring

HERE = Path(__file__).resolve().parent
CRANE = HERE.parent / "env_wrapper.py"


class Case(NamedTuple):
    env: str
    steps: int
    yardstick: str | float | None = None  # a controller, or a published return
    settings: Json = {}  # noqa: RUF012
    episodes: int = 30
    evaluations: int = 10


def _own(file: str, name: str) -> str:
    return f"{HERE / file}.py:{name}"


_LINEAR = {"drive": "Drive", "aircraft": "Aircraft", "tanks": "Tanks", "balance": "Balance", "servo": "NoisyServo"}
_REACTOR, _MOTOR, _FETCH = (_own("plants", name) for name in ("Reactor", "Motor", "fetch"))
_CONTROLLED = {
    "reactor": Case(_REACTOR, 10_000, _own("plants", "ReactorPI"), evaluations=20),
    "motor": Case(_MOTOR, 30_000, _own("plants", "MotorPI"), episodes=10),
    "crane": Case(f"{CRANE}:Crane", 30_000, f"{CRANE}:hand_written", evaluations=20),
}
_SUITE = {"cheetah-run": 831, "hopper-stand": 690, "finger-turn_hard": 727, "walker-run": 772}
GROUPS: dict[str, dict[str, Case]] = {
    "linear": {
        name: Case(_own("linear_plants", own), 100_000, _own("linear_plants", f"{own}LQR"))
        for name, own in _LINEAR.items()
    },
    "plants": {
        "reactor": Case(_REACTOR, 50_000, _own("plants", "ReactorPI")),
        "reach": Case(_FETCH, 50_000, _own("plants", "ReachPI")),
        "motor": Case(_MOTOR, 300_000, _own("plants", "MotorPI"), episodes=10, evaluations=4),
    },
    "short": {
        "pendulum": Case("Pendulum-v1", 50_000, episodes=100),
        "mountain-car": Case("MountainCarContinuous-v0", 60_000, episodes=100),
        "inverted-pendulum": Case("InvertedPendulum-v5", 60_000),
        "reacher": Case("Reacher-v5", 100_000, episodes=100),
        "lander": Case("LunarLanderContinuous-v3", 100_000, episodes=100, evaluations=4),
        "bipedal": Case("BipedalWalker-v3", 150_000, evaluations=3),
        "half-cheetah": Case("HalfCheetah-v5", 150_000, episodes=10, evaluations=3),
        "cartpole-swingup": Case("dm_control/cartpole-swingup-v0", 100_000, episodes=10, evaluations=2),
        "spot": Case(_own("tasks", "Spot"), 30_000, evaluations=5),
    },
    "long": {
        "swimmer": Case("Swimmer-v5", 500_000, episodes=10, evaluations=5),
        "hopper": Case("Hopper-v5", 600_000, episodes=20, evaluations=8),
        "walker2d": Case("Walker2d-v5", 600_000, episodes=20, evaluations=6),
        **{
            name: Case(f"dm_control/{name}-v0", 250_000, score, episodes=20, evaluations=2)
            for name, score in _SUITE.items()
        },
    },
    "head-start": {
        **{f"{name}-alone": case for name, case in _CONTROLLED.items()},
        **{
            f"{name}-guided": case._replace(settings={"CONTROLLER": case.yardstick})
            for name, case in _CONTROLLED.items()
        },
        **{
            f"{name}-residual": case._replace(settings={"CONTROLLER": case.yardstick, "RESIDUAL": 0.2})
            for name, case in _CONTROLLED.items()
        },
        "docking-guided": Case(
            _own("tasks", "Docking"), 40_000, _own("tasks", "best_pilot"), {"CONTROLLER": _own("tasks", "timid_pilot")}
        ),
        "pendulum-limited": Case("Pendulum-v1", 50_000, settings={"MAX_ACTION_CHANGE": 0.5}, episodes=100),
    },
    "spaces": {
        "cartpole": Case("CartPole-v1", 50_000),
        "acrobot": Case("Acrobot-v1", 60_000, episodes=100),
        "lander-discrete": Case("LunarLander-v3", 150_000, episodes=100, evaluations=5),
        "taxi": Case("Taxi-v4", 100_000, episodes=300),
        "taxi-ppo": Case("Taxi-v4", 300_000, settings={"ALGO": "PPO"}, episodes=300),
        "reach-sparse": Case(
            _FETCH, 10_000, settings={"ENV_KWARGS": {"name": "FetchReach-v4"}}, episodes=100, evaluations=4
        ),
        "parking": Case("highway_env:parking-v0", 30_000, episodes=40, evaluations=1),
        "push": Case(_FETCH, 300_000, settings={"ENV_KWARGS": {"name": "FetchPush-v4"}}, episodes=100, evaluations=6),
    },
}
CASES = {name: case for group in GROUPS.values() for name, case in group.items()}
_KEPT = ("mean", "action_change", "terminated", "success_rate")


def run(name: str, seed: int, changes: Json) -> Json:
    """Scores last.npz on episodes that training never saw."""
    case = CASES[name]
    settings = {"ENV": case.env, "MAX_ENV_STEPS": case.steps, **case.settings, **changes}
    settings.setdefault("EVAL_EVERY", settings["MAX_ENV_STEPS"] // case.evaluations)
    with tempfile.TemporaryDirectory() as scratch:
        run_dir = Path(scratch, "run")
        result = measuring.train(run_dir, **settings, RANDOM_SEED=seed)
        arguments = [f"{key}={settings[key]}" for key in ("ENV", "CONTROLLER") if key in settings]
        arguments += ["--against", case.yardstick] if isinstance(case.yardstick, str) else []
        scores = measuring.evaluate(run_dir / "policies" / "last.npz", case.episodes, *arguments, "NUM_AGENTS=1")
        rows, config = measuring.evaluations(run_dir), read_json(run_dir / "config.json")
    record = {"case": name, "seed": seed, "changes": changes, **_rounded(scores)}
    record |= {"yardstick": _rounded(scores["against"])} if "against" in scores else {}
    record |= {"controller": round(rows[-1]["controller_return"], 4)} if "controller_return" in rows[-1] else {}
    record |= {"discount": result["discount"], "steps_per_update": config["ENV_STEPS_PER_UPDATE"]}
    record |= {"findings": [finding["kind"] for finding in result["findings"]], "seconds": round(result["seconds"])}
    return record | {"curve": [[row["env_steps"], float(f"{row['mean_return']:.4g}")] for row in rows]}


def _rounded(scores: Json) -> Json:
    return {key: float(f"{scores[key]:.4g}") for key in _KEPT if scores.get(key) is not None}


def report(path: Path) -> None:
    groups = defaultdict(list)
    for record in sorted(measuring.read_results(path), key=lambda own: (list(CASES).index(own["case"]), own["seed"])):
        groups[str(record["changes"] or ""), record["case"]].append(record)
    print(
        "| Case | Changes | Steps | Return, by seed | Cost against the yardstick | Change of action against it | Discount |"
    )
    print("| --- " * 7 + "|")
    ratios: dict[str, dict[str, float]] = defaultdict(dict)
    for (changes, name), records in groups.items():
        cells = [", ".join(f"{record['mean']:.4g}" for record in records), "", ""]
        for index, key in enumerate(("mean", "action_change") if "yardstick" in records[0] else (), 1):
            shares = [record[key] / record["yardstick"][key] for record in records]
            cells[index] = f"**{statistics.median(shares):.2f}** ({', '.join(f'{share:.2f}' for share in shares)})"
            if key == "mean" and name in GROUPS["linear"] | GROUPS["plants"]:
                ratios[changes][name] = statistics.median(shares)
        discounts = ", ".join(f"{record['discount']:.2f}" for record in records)
        print(f"| {name} | {changes} | {records[0]['curve'][-1][0]:,} | {' | '.join(cells)} | {discounts} |")
    for changes, own in ratios.items():
        worst = max(own, key=own.__getitem__)
        mean = statistics.geometric_mean(own.values())
        print(
            f"\n{changes or 'Defaults'}: over {len(own)} plants, a geometric mean of {mean:.2f}; the worst is {worst}, {own[worst]:.2f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="GROUP_OR_CASE", help=", ".join([*GROUPS, *CASES]))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--jobs", type=int, default=1, help="runs at once")
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help="changes to the defaults")
    parser.add_argument("--output", type=Path, default=measuring.RESULTS / "suite.jsonl")
    parser.add_argument("--report", action="store_true")
    options = parser.parse_args()
    if options.report:
        return report(options.output)
    names = [name for given in options.names or ["linear", "plants", "short"] for name in GROUPS.get(given, [given])]
    changes = parse_assignments(options.set)
    done = {(own["case"], own["seed"]) for own in measuring.read_results(options.output) if own["changes"] == changes}
    wanted = [(name, seed) for seed, name in itertools.product(options.seeds, names) if (name, seed) not in done]
    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(lambda own: measuring.append_result(options.output, run(own[0], own[1], changes)), wanted))


if __name__ == "__main__":
    main()
