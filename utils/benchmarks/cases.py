"""What the suite runs."""

import csv
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from d4pg.config.presets import BUDGETS, DEFAULT_BUDGET
from d4pg.files import Json
from utils.benchmarks import measuring, tasks
from utils.benchmarks.nonlinear_plants import PLANTS

HERE = Path(__file__).resolve().parent
CRANE = HERE.parent / "env_wrapper.py"


class Case(NamedTuple):
    env: str
    steps: int
    yardstick: str | None = None  # a controller
    settings: Json = {}  # noqa: RUF012
    episodes: int = 30
    evaluations: int = 10
    prepare: Callable[[Path, int], Json] | None = None  # from a folder and a seed, to more settings


def _own(file: str, name: str) -> str:
    return f"{HERE / file}.py:{name}"


def _nominal_policy(folder: Path, seed: int) -> Json:
    measuring.train(folder / "nominal", ENV=_REACTOR, MAX_ENV_STEPS=15_000, EVAL_EVERY=15_000, RANDOM_SEED=seed)
    return {"START_FROM": str(folder / "nominal")}


def _pilots_log(folder: Path, seed: int) -> Json:
    env, rows = tasks.Docking(), []
    for episode in range(40):
        observation, over = env.reset(seed=1000 * (seed + 1) + episode)[0], False
        while not over:
            action = tasks.timid_pilot(observation)
            following, reward, terminated, truncated, _ = env.step(action)
            rows.append([episode, *observation, *action, reward, int(terminated)])
            observation, over = following, terminated or truncated
    names = ["episode", *(f"observation_{index}" for index in range(4)), "action_0", "action_1", "reward", "terminated"]
    with (folder / "log.csv").open("w", newline="") as file:
        csv.writer(file).writerows([names, *rows])
    return {"DEMONSTRATIONS": str(folder / "log.csv")}


def _episodes_to_score(control_suite_task: str) -> int:
    """Where an episode earns nearly all or nothing, ten say little."""
    return 40 if control_suite_task.startswith(("reacher", "finger-turn", "hopper-stand")) else 10


_ONE_EPISODE = {"NUM_EPS_EVAL": 1}  # only last.npz is scored, afterwards
_HOTTER = {"ENV_KWARGS": {"heat_transfer": 1.1}}
_DOCKING = Case(_own("tasks", "Docking"), 40_000, _own("tasks", "best_pilot"))
_LINEAR = {"drive": "Drive", "aircraft": "Aircraft", "tanks": "Tanks", "balance": "Balance", "servo": "NoisyServo"}
_REACTOR, _MOTOR, _FETCH = (_own("plants", name) for name in ("Reactor", "Motor", "fetch"))
_CONTROLLED = {
    "reactor": Case(_REACTOR, 10_000, _own("plants", "ReactorPI"), evaluations=20),
    "motor": Case(_MOTOR, 30_000, _own("plants", "MotorPI"), episodes=10),
    "crane": Case(f"{CRANE}:Crane", 30_000, f"{CRANE}:hand_written", evaluations=20),
}
_CONTROL_SUITE = (
    *("acrobot-swingup", "ball_in_cup-catch", "cartpole-balance", "cartpole-balance_sparse", "cartpole-swingup"),
    *("cartpole-swingup_sparse", "cheetah-run", "finger-spin", "finger-turn_easy", "finger-turn_hard", "hopper-hop"),
    *("hopper-stand", "pendulum-swingup", "reacher-easy", "reacher-hard", "walker-run", "walker-stand", "walker-walk"),
)
_LONG_TASKS = (
    *("Reacher-v5", "LunarLanderContinuous-v3", "BipedalWalker-v3", "Swimmer-v5", "Hopper-v5", "Walker2d-v5"),
    *("HalfCheetah-v5", "Ant-v5", "Humanoid-v5", "BipedalWalkerHardcore-v3"),
)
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
        "lander": Case("LunarLanderContinuous-v3", 100_000, episodes=100, evaluations=4),
        "bipedal": Case("BipedalWalker-v3", 150_000, evaluations=3),
        "hopper": Case("Hopper-v5", 150_000, episodes=20, evaluations=3),
        "swimmer": Case("Swimmer-v5", 150_000, episodes=10, evaluations=2),
        "spot": Case(_own("tasks", "Spot"), 30_000, evaluations=5),
    },
    "default-budgets": {
        env: Case(env, BUDGETS.get(env, {}).get("D4PG", DEFAULT_BUDGET), evaluations=6) for env in _LONG_TASKS
    },
    "dm_control": {
        name: Case(f"dm_control/{name}-v0", 250_000, None, _ONE_EPISODE, _episodes_to_score(name), evaluations=1)
        for name in _CONTROL_SUITE
    },
    "nonlinear": {name: Case(_own("nonlinear_plants", name), 60_000, episodes=10, evaluations=1) for name in PLANTS},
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
        "changed-alone": Case(_REACTOR, 15_000, settings=_HOTTER, evaluations=5),
        "changed-started": Case(_REACTOR, 3_000, settings=_HOTTER, evaluations=3, prepare=_nominal_policy),
        "docking-alone": _DOCKING,
        "docking-guided": _DOCKING._replace(settings={"CONTROLLER": _own("tasks", "timid_pilot")}),
        "docking-logged": _DOCKING._replace(prepare=_pilots_log),
        "pendulum-limited": Case("Pendulum-v1", 50_000, settings={"MAX_ACTION_CHANGE": 0.5}, episodes=100),
    },
    "baselines": {
        f"{algo.lower()}-{name}": Case(env, steps, settings={"ALGO": algo}, evaluations=2)
        for algo in ("PPO", "A3C", "ACER")
        for name, env, steps in (
            ("cartpole", "CartPole-v1", 100_000),
            ("acrobot", "Acrobot-v1", 100_000),
            ("lander", "LunarLander-v3", 300_000),
        )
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
