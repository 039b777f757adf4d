"""How near D4PG's compiled update comes to the time that its matrix products alone take.

python -m utils.benchmarks learner [NAME=VALUE ...]
"""

import itertools
import statistics
import sys
import time
from collections.abc import Callable

import numpy as np
import threadpoolctl

from d4pg.acting.jobs import Report
from d4pg.algorithms import algorithm
from d4pg.config.params_file import parse_assignments
from d4pg.config.settings import Settings
from d4pg.config.values import check_values
from d4pg.networks import startup
from d4pg.networks.sizes import dense_sizes
from d4pg.policy.preprocessing import Preprocessing
from d4pg.policy.spaces import action_box, observation_box
from d4pg.policy.task import Task
from d4pg.replay.statistics import Tally
from d4pg.replay.transitions import Rollout
from d4pg.training.resolve import resolve

OBSERVATIONS, ACTIONS = 24, 4  # BipedalWalker's
ROUNDS = 40


def products(settings: Settings, task: Task) -> list[tuple[float, tuple[int, int, int]]]:
    """The (m, k, n) of every matrix product of the plain layers in one update, each with how often."""
    s, batch = settings, settings.BATCH_SIZE
    actor = [OBSERVATIONS, *dense_sizes(s, task), ACTIONS]
    critic = [OBSERVATIONS + ACTIONS, *dense_sizes(s, task), s.NUM_ATOMS]

    def forward(sizes: list[int]) -> list[tuple[int, int, int]]:
        return [(batch, inputs, outputs) for inputs, outputs in itertools.pairwise(sizes)]

    def to_inputs(sizes: list[int]) -> list[tuple[int, int, int]]:
        return [(m, n, k) for m, k, n in forward(sizes)]

    def trained(sizes: list[int]) -> list[tuple[int, int, int]]:
        return forward(sizes) + [(k, m, n) for m, k, n in forward(sizes)] + to_inputs(sizes)[1:]

    always = forward(actor) + forward(critic) + trained(critic)
    delayed = trained(actor) + forward(critic) + to_inputs([ACTIONS, *critic[1:]])
    smoothed = [(m // 4, k, n) for m, k, n in forward(actor) * 3] if s.SMOOTHNESS != 0 else []

    def turned(sizes: list[int]) -> list[tuple[int, int, int]]:
        return [(k, k, n) for _, k, n in forward(sizes) * 2] if s.OPTIMISER == "soap" else []

    always, delayed = always + turned(critic), delayed + turned(actor) + smoothed
    return [(1, shape) for shape in always] + [(1 / s.ACTOR_DELAY, shape) for shape in delayed]


def seconds(function: Callable[[], object], repeats: int = 1) -> float:
    started = time.perf_counter()
    for _ in range(repeats):
        function()
    return (time.perf_counter() - started) / repeats


def bound(settings: Settings, task: Task, rng: np.random.Generator) -> float:
    """Seconds for those products in NumPy's BLAS, with operands in the cache and nothing else to do."""
    total = 0.0
    for share, (m, k, n) in products(settings, task):
        left, right, out = (rng.random(shape, np.float32) for shape in ((m, k), (k, n), (m, n)))
        np.matmul(left, right, out=out)
        total += share * seconds(lambda: np.matmul(left, right, out=out), 8)  # noqa: B023
    return total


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
    rows = algorithm("D4PG").packer(settings, task)(rollout, None)
    return Report(steps, steps, Tally(task.observer, "agent")(rollout, 0.99)[0], rows, [], [])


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
    from d4pg.algorithms.d4pg.learner import D4PG

    learner, rng = D4PG(settings, task, algorithm("D4PG").schedule(settings, task)), np.random.default_rng(0)
    learner.take(0, random_report(settings, task, 1000))
    count = learner.schedule.updates_per_call
    first_call = seconds(lambda: learner.update(count, 0))
    (_, batches), coefficients = learner.draw(beta=1), learner.coefficients(progress=0)
    with threadpoolctl.threadpool_limits(settings.LEARNER_THREADS or 1, "blas"):
        # In turns, so that both see the same noise from the machine.
        pairs = [
            (seconds(lambda: learner.learn_from(batches, count, coefficients)) / count, bound(settings, task, rng))
            for _ in range(ROUNDS)
        ]
    ours, best = (statistics.median(times) for times in zip(*pairs, strict=True))
    return f"{1 / ours:.0f} updates/s, bound {1 / best:.0f}: {best / ours:.0%}. First call {first_call:.1f} s."


if __name__ == "__main__":
    chosen = parse_assignments(sys.argv[1:])
    for name, preset in {"default": {}, "classic": {"PRESET": "classic"}}.items():
        print(f"{name}: {measure(preset | chosen)}", flush=True)
