"""Steps per second against the number of agents, with a simulator that waits 20 ms a step.

python -m utils.benchmark_scaling [--launcher processes|ray]      Ray runs in a sandbox, which needs root
"""

import argparse
import contextlib
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from utils import measuring
from utils.ray_sandbox import Cluster

AGENTS = (1, 2, 4, 8, 16, 32)
MEASURED_SECONDS = 10
SIMULATOR = """
import time
import gymnasium

class Waiting(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("Pendulum-v1"))

    def step(self, action):
        time.sleep(0.02)
        return self.env.step(action)
"""


def steps_per_second(agents: int, cluster: Cluster | None) -> float:
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "waiting.py").write_text(SIMULATOR)
        run_dir = Path(scratch, "run")
        settings: dict[str, Any] = {"ENV": "waiting.py:Waiting", "NUM_AGENTS": agents, "ENV_STEPS_PER_UPDATE": 16}
        # Long enough for every agent to have started, and the learner to have compiled, before we measure.
        settings |= {"MAX_SECONDS": 15 + agents * (1 if cluster else 0.4) + MEASURED_SECONDS}
        settings |= {"WARMUP_STEPS": 0, "NUM_EPS_EVAL": 1, "MAX_EP_LENGTH": 100}
        if cluster:
            command = measuring.train_command(run_dir, **settings, LAUNCHER="ray", RAY_ADDRESS=cluster.address)
            subprocess.run(
                cluster.head.command(*command, cwd=scratch), env=cluster.environment, check=True, capture_output=True
            )
        else:
            measuring.train(run_dir, **settings)
        points = EventAccumulator(str(run_dir / "train")).Reload().Scalars("speed/steps_per_second")[:-1]
    first = next(point for point in points if point.wall_time >= points[-1].wall_time - MEASURED_SECONDS)
    return (points[-1].step - first.step) / (points[-1].wall_time - first.wall_time)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launcher", choices=("processes", "ray"), default="processes")
    launcher = parser.parse_args().launcher
    started = time.perf_counter()
    for _ in range(100):
        time.sleep(0.02)
    ideal = 100 / (time.perf_counter() - started)  # of one agent that did nothing but wait
    with Cluster() if launcher == "ray" else contextlib.nullcontext() as cluster:
        for cpus in (0, 16, 16) if cluster else ():
            cluster.add_node(cpus)  # type: ignore[union-attr]
        for agents in AGENTS:
            rate = steps_per_second(agents, cluster)
            print(
                f"{launcher}, {agents} agents: {rate:.0f} steps/s, {rate / (agents * ideal):.0%} of linear", flush=True
            )


if __name__ == "__main__":
    main()
