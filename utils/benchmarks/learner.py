"""The CPU time of one of D4PG's updates at BipedalWalker's sizes, with the Python between compiled calls.

python -m utils.benchmarks learner [NAME=VALUE ...]
"""

import statistics
import sys
import time
from collections.abc import Callable

import numpy as np
import threadpoolctl

from d4pg.acting.jobs import Report
from d4pg.algorithms.builtin import algorithm
from d4pg.config.params_file import parse_assignments
from d4pg.config.settings import Settings
from d4pg.config.values import check_values
from d4pg.networks import startup
from d4pg.policy.preprocessing import Preprocessing
from d4pg.policy.spaces import action_box, observation_box
from d4pg.policy.task import Task
from d4pg.replay.statistics import RolloutStatistics
from d4pg.replay.transitions import Rollout
from d4pg.training.resolve import resolve

OBSERVATIONS, ACTIONS = 24, 4  # BipedalWalker's
ROUNDS = 40


def seconds(function: Callable[[], object], repeats: int = 1) -> float:
    started = time.process_time()
    for _ in range(repeats):
        function()
    return (time.process_time() - started) / repeats


def random_report(settings: Settings, task: Task, steps: int) -> Report:
    rng, rollout = np.random.default_rng(0), Rollout.blank(task.observer.blank(steps, 1), task.actions.size)
    for array in (
        rollout.observations["vector"],
        rollout.next_observations["vector"],
        rollout.actions,
        rollout.rewards,
    ):
        array[:] = rng.uniform(-1, 1, array.shape)
    rollout.valid[:] = rollout.ended[-1] = True
    rows = algorithm("D4PG").adder(settings, task)(rollout, None)
    return Report(steps, steps, RolloutStatistics(task.observer, "agent")(rollout, 0.99)[0], rows, [], [])


def measure(given: dict) -> str:
    settings = resolve(
        check_values(Settings, {**given, "REPLAY_MEM_SIZE": 10_000}),
        "",
        stock=False,
    )
    startup.start(settings.LEARNER_THREADS or 1)
    ones = np.ones(ACTIONS)
    task = Task(
        observation_box(np.zeros(OBSERVATIONS), 1, np.float32), action_box(-ones, ones, np.float32), Preprocessing()
    )
    algo = algorithm(settings.ALGO)
    learner = algo.make_learner(algo.with_network_sizes(settings, task), task, {})
    learner.take(0, random_report(settings, task, 1000))
    count = learner.schedule.updates_per_call
    first_call = seconds(lambda: learner.update(count, 0))
    with threadpoolctl.threadpool_limits(1, "blas"):
        times = [1e6 * seconds(lambda: learner.update(count, 0)) / count for _ in range(ROUNDS)]
    return f"{statistics.median(times):.0f} µs an update, {min(times):.0f} at best. First call {first_call:.1f} s."


if __name__ == "__main__":
    print(measure(parse_assignments(sys.argv[1:])))
