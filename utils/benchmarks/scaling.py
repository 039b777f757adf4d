"""Steps per second against the number of agents, with a simulator that waits 20 ms a step.

python -m utils.benchmarks scaling [--launcher processes|ray]      Ray runs in a sandbox, which needs root
"""

import argparse
import contextlib
import os
import subprocess
import tempfile
import time
from pathlib import Path

from utils.benchmarks import measuring
from utils.ray_sandbox import Cluster

MEASURED_SECONDS, WINDING_DOWN_SECONDS = 10, 5
SIMULATOR = """
import time
import gymnasium

class Waiting(gymnasium.Wrapper):
    def __init__(self, log):
        super().__init__(gymnasium.make("Pendulum-v1"))
        self.log = open(log, "a", buffering=1)

    def step(self, action):
        time.sleep(0.02)
        self.log.write(f"{time.time()}\\n")
        return self.env.step(action)
"""


def steps_per_second(agents: int, cluster: Cluster | None) -> float:
    """By the simulators' own log of their steps: reports come in lumps, which would blur a short window."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "waiting.py").write_text(SIMULATOR)
        run_dir, log = Path(scratch, "run"), Path(scratch, "steps")
        settings: dict = {"ENV": "waiting.py:Waiting", "NUM_AGENTS": agents, "ENV_STEPS_PER_UPDATE": 16}
        # Long enough for every agent to have started, and the learner to have compiled, before we measure.
        starting = 18 + agents if cluster else 10 + 0.4 * agents
        settings |= {"MAX_SECONDS": starting + MEASURED_SECONDS + WINDING_DOWN_SECONDS}
        settings |= {"WARMUP_STEPS": 0, "NUM_EPS_EVAL": 1, "MAX_EP_LENGTH": 100}
        settings |= {"ENV_KWARGS": {"log": str(log)}, "EVAL_ENV_KWARGS": {"log": os.devnull}}
        if cluster:
            command = measuring.train_command(run_dir, **settings, LAUNCHER="ray", RAY_ADDRESS=cluster.address)
            subprocess.run(
                cluster.head.command(*command, cwd=scratch), env=cluster.environment, check=True, capture_output=True
            )
        else:
            measuring.train(run_dir, **settings)
        times = [float(line) for line in log.read_text().split()]
    end = max(times) - WINDING_DOWN_SECONDS
    return sum(end - MEASURED_SECONDS < moment <= end for moment in times) / MEASURED_SECONDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launcher", choices=("processes", "ray"), default="processes")
    parser.add_argument("--agents", nargs="+", type=int, default=[1, 2, 4, 8, 16, 32])
    options = parser.parse_args()
    launcher = options.launcher
    started = time.perf_counter()
    for _ in range(100):
        time.sleep(0.02)
    ideal = 100 / (time.perf_counter() - started)  # of one agent that did nothing but wait
    with Cluster() if launcher == "ray" else contextlib.nullcontext() as cluster:
        for cpus in (0, 16, 16) if cluster else ():
            cluster.add_node(cpus)  # type: ignore[union-attr]
        for agents in options.agents:
            rate = steps_per_second(agents, cluster)
            print(
                f"{launcher}, {agents} agents: {rate:.0f} steps/s, {rate / (agents * ideal):.0%} of linear", flush=True
            )


if __name__ == "__main__":
    main()
