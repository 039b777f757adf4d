"""The main process's CPU time for one agent's report and for one update, which together limit how far agents scale.

python -m utils.benchmarks costs [--launcher processes|ray]      Ray runs in a sandbox, which needs root
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import threadpoolctl

from d4pg.acting.jobs import Collect, Describe
from d4pg.algorithms import algorithm
from d4pg.networks import startup
from d4pg.runtime.supervisor import Finished
from d4pg.training.resolve import resolve
from d4pg.training.workers import agent_name, supervise
from utils.ray_sandbox import Cluster

ENV, AGENTS, JOB_STEPS, ROUNDS = "Pendulum-v1", 8, 16, 200


def measure(ray_address: str | None) -> None:
    given = {"ENV": ENV, "NUM_AGENTS": AGENTS, "REPLAY_MEM_SIZE": 100_000, "RAY_ADDRESS": ray_address}
    settings = resolve(given | {"LAUNCHER": "ray" if ray_address else "processes"}, ENV, stock=False)
    names = [agent_name(index) for index in range(AGENTS)]
    startup.start(threads=1)
    threadpoolctl.threadpool_limits(1, "blas")
    with supervise(settings, ENV, 0) as supervisor:
        task = (supervisor.ask(Describe(), [[name] for name in names]) or [])[0].task
        learner, reporting, updating = algorithm("D4PG").make_learner(settings, task), [], []
        for _ in range(ROUNDS):
            started, weights = time.process_time(), learner.acting_network()
            for name in names:
                supervisor.send(name, Collect(JOB_STEPS, False), weights)
            while not all(map(supervisor.has_room, names)):
                for event in supervisor.poll(1):
                    assert isinstance(event, Finished)
                    learner.take(0, event.result)
            reported = time.process_time()
            learner.update(learner.schedule.updates_per_call, 0)
            reporting.append((reported - started) / AGENTS)
            updating.append((time.process_time() - reported) / learner.schedule.updates_per_call)
    report, update = (1000 * sorted(times)[ROUNDS // 2] for times in (reporting, updating))
    print(f"{settings.LAUNCHER}: {report:.2f} ms a report, with new weights each time; {update:.2f} ms an update")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launcher", choices=("processes", "ray"), default="processes")
    parser.add_argument("--inside-sandbox", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.launcher == "processes":
        return measure(options.inside_sandbox)
    with Cluster() as cluster:
        for cpus in (0, AGENTS):
            cluster.add_node(cpus)
        again = [sys.executable, "-m", "utils.benchmarks", "costs", "--inside-sandbox", cluster.address]
        subprocess.run(cluster.head.command(*again, cwd=Path.cwd()), env=cluster.environment, check=True)


if __name__ == "__main__":
    main()
