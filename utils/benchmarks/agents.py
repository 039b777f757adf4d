"""Steps per second against the number of agents, with simulators that keep a core busy. It needs no TensorFlow.

python -m utils.benchmarks agents [--agents 1 2 4 ...] [NAME=VALUE ...]

Agents, jobs, weights and the replay are those of a run. Updates cost nothing, so this is the most that agents can give.
"""

import argparse
import dataclasses
import itertools
import time

import numpy as np
import threadpoolctl

from d4pg.acting.jobs import Describe
from d4pg.algorithms.d4pg.spec import SPEC
from d4pg.config.params_file import parse_assignments
from d4pg.config.settings import Settings
from d4pg.networks.sizes import dense_sizes
from d4pg.policy.graph import Symbol, apply, trace
from d4pg.policy.layers import LAYER_NORM_EPSILON, standardise
from d4pg.policy.network import Network, Normaliser
from d4pg.policy.task import Task
from d4pg.replay.buffer import Replay
from d4pg.runtime.supervisor import Finished
from d4pg.training.budget import Budget, Counters
from d4pg.training.collection import Collection
from d4pg.training.plan import make_plan
from d4pg.training.workers import agent_name, supervise

STARTING_SECONDS, MEASURED_SECONDS = 1, 3


def untrained_actor(settings: Settings, task: Task) -> Network:
    rng, (features,) = np.random.default_rng(0), task.observer.dtype["vector"].shape
    sizes = [features, *dense_sizes(settings, task), task.actions.size]
    kernels = [rng.standard_normal(shape, np.float32) / shape[0] for shape in itertools.pairwise(sizes)]

    def forward(inputs: dict[str, Symbol], weights: list[Symbol]) -> list[Symbol]:
        first = standardise(inputs["features"] @ weights[0] + 0.0, LAYER_NORM_EPSILON) * 1.0 + 0.0
        return [apply("relu", apply("relu", first) @ weights[1] + 0.0) @ weights[2] + 0.0]

    trunk = trace(lambda inputs, _: [inputs["vector"]], {"vector": (features,)})
    return Network(
        task.actions, {"vector": Normaliser.fixed(1)}, trunk, trace(forward, {"features": (features,)}, kernels)
    )


def steps_per_second(given: dict) -> float:
    plan, counters = make_plan({"WARMUP_STEPS": 0, "MAX_ENV_STEPS": 10**9, **given}), Counters()
    s = plan.settings
    with supervise(s, plan.env_name, launch=1) as supervisor:
        tasks = supervisor.ask(Describe(), [[agent_name(index)] for index in range(s.agents)])
        assert tasks is not None
        task, started = tasks[0].task, time.monotonic()
        actor, replay = untrained_actor(s, task), Replay(SPEC.replay_layout(s, task), 1_000_000, s.PRIORITY_ALPHA)
        collection = Collection(s, task, SPEC.schedule(s, task), supervisor, counters, Budget(s, counters, started))
        totals = []
        for seconds in (STARTING_SECONDS, STARTING_SECONDS + MEASURED_SECONDS):
            while time.monotonic() < started + seconds:
                collection.hand_out(lambda: dataclasses.replace(actor))  # a copy counts as new weights
                for event in supervisor.poll(0.05):
                    assert isinstance(event, Finished), f"{event.name} was lost"
                    collection.received(event.name, event.job, event.result)
                    replay.add(collection.agents[event.name], event.result.experience)
                while due := collection.limiter.updates_due(more_to_come=True):
                    counters.updates += due
                    collection.limiter.updated(due)
            totals.append(counters.env_steps)
    return (totals[1] - totals[0]) / MEASURED_SECONDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("settings", nargs="*", metavar="NAME=VALUE")
    parser.add_argument("--agents", nargs="+", type=int, default=[1, 2, 4, 8, 15])
    options = parser.parse_args()
    given = {"ENV": "BipedalWalker-v3", **parse_assignments(options.settings)}
    with threadpoolctl.threadpool_limits(1, "blas"):
        for agents in options.agents:
            print(f"{agents} agents: {steps_per_second({**given, 'NUM_AGENTS': agents}):.0f} steps/s", flush=True)


if __name__ == "__main__":
    main()
