"""How near D4PG's compiled update comes to the time that its matrix products alone take.

python -m utils.benchmark_learner [NAME=VALUE ...]
"""

import itertools
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import threadpoolctl

from d4pg.algorithms import ALGORITHMS
from d4pg.config.params_file import parse_assignments
from d4pg.config.resolve import check_values, resolve
from d4pg.config.settings import Settings
from d4pg.envs.spaces import action_box, observation_box
from d4pg.envs.task import Controls, Task
from d4pg.learning import startup

OBSERVATIONS, ACTIONS = 24, 4  # BipedalWalker's
ROUNDS = 40


def products(settings: Settings) -> list[tuple[float, tuple[int, int, int]]]:
    """The (m, k, n) of every matrix product that one update needs, each with how often."""
    s, batch = settings, settings.BATCH_SIZE
    actor = [OBSERVATIONS, s.DENSE1_SIZE, s.DENSE2_SIZE, ACTIONS]
    critic = [OBSERVATIONS + ACTIONS, s.DENSE1_SIZE, s.DENSE2_SIZE, s.NUM_ATOMS]

    def forward(sizes: list[int]) -> list[tuple[int, int, int]]:
        return [(batch, inputs, outputs) for inputs, outputs in itertools.pairwise(sizes)]

    def to_inputs(sizes: list[int]) -> list[tuple[int, int, int]]:
        return [(m, n, k) for m, k, n in forward(sizes)]

    def trained(sizes: list[int]) -> list[tuple[int, int, int]]:
        return forward(sizes) + [(k, m, n) for m, k, n in forward(sizes)] + to_inputs(sizes)[1:]

    always = forward(actor) + forward(critic) + trained(critic)
    delayed = trained(actor) + forward(critic) + to_inputs([ACTIONS, *critic[1:]])
    return [(1, shape) for shape in always] + [(1 / s.ACTOR_DELAY, shape) for shape in delayed]


def seconds(function: Callable[[], Any], repeats: int = 1) -> float:
    started = time.perf_counter()
    for _ in range(repeats):
        function()
    return (time.perf_counter() - started) / repeats


def bound(settings: Settings, rng: np.random.Generator) -> float:
    """Seconds for those products in NumPy's BLAS, with operands in the cache and nothing else to do."""
    total = 0.0
    for share, (m, k, n) in products(settings):
        left, right, out = (rng.random(shape, np.float32) for shape in ((m, k), (k, n), (m, n)))
        np.matmul(left, right, out=out)
        total += share * seconds(lambda: np.matmul(left, right, out=out), 8)  # noqa: B023
    return total


def measure(given: dict[str, Any]) -> str:
    settings = resolve(check_values(Settings, {**given, "REPLAY_MEM_SIZE": 10_000}), "", stock=False)
    startup.start(settings.LEARNER_THREADS or 1)
    ones = np.ones(ACTIONS)
    task = Task(observation_box(np.zeros(OBSERVATIONS), 1, np.float32), action_box(-ones, ones, np.float32), Controls())
    learner, rng = ALGORITHMS["D4PG"].make_learner(settings, task), np.random.default_rng(0)
    count = learner.pace.updates_per_call
    widths: dict[str, tuple[int, ...]] = {
        "observations": (OBSERVATIONS,),
        "next_observations": (OBSERVATIONS,),
        "actions": (ACTIONS,),
    }
    widths |= dict.fromkeys(("rewards", "discounts", "weights"), ())
    batches = {name: rng.random((count, settings.BATCH_SIZE, *width), np.float32) for name, width in widths.items()}
    learner.normaliser = lambda: (np.zeros(OBSERVATIONS, np.float32), np.ones(OBSERVATIONS, np.float32), np.float32(10))
    first_call = seconds(lambda: learner.learn_from(batches, count, 0))
    with threadpoolctl.threadpool_limits(settings.LEARNER_THREADS or 1, "blas"):
        # In turns, so that both see the same noise from the machine.
        pairs = [
            (seconds(lambda: learner.learn_from(batches, count, 0)) / count, bound(settings, rng))
            for _ in range(ROUNDS)
        ]
    ours, best = (statistics.median(times) for times in zip(*pairs, strict=True))
    return f"{1 / ours:.0f} updates/s, bound {1 / best:.0f}: {best / ours:.0%}. First call {first_call:.1f} s."


if __name__ == "__main__":
    chosen = parse_assignments(sys.argv[1:])
    for name, preset in {"default": {}, "classic": {"PRESET": "classic"}}.items():
        print(f"{name}: {measure(preset | chosen)}", flush=True)
