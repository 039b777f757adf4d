import csv
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil

from d4pg.acting.agent import Agent
from d4pg.acting.policy import StoredPolicy
from d4pg.algorithms import ALGORITHMS
from d4pg.config.resolve import resolve
from d4pg.envs.naming import canonical_name
from d4pg.envs.source import EnvSource
from d4pg.envs.task import Controls
from d4pg.files import to_json
from d4pg.records import Collect, Rollout

TESTS = Path(__file__).parent
ROOT = TESTS.parent
ALGOS = list(ALGORITHMS)
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(TESTS)}
QUICK = {"DENSE1_SIZE": 32, "DENSE2_SIZE": 32, "WARMUP_STEPS": 200, "NUM_EPS_EVAL": 2}


def quick(algo="D4PG", **settings):
    """Settings for a short run on the tracking task."""
    own = {"D4PG": {"BATCH_SIZE": 32}, "PPO": {"ROLLOUT_STEPS": 256, "BATCH_SIZE": 64, "NUM_EPOCHS": 4}}.get(algo, {})
    env = "simulators:Choosing" if algo == "ACER" else "simulators:Tracking"
    return {"ENV": env, "ALGO": algo, **QUICK, **own, **settings}


def command(*words, **settings):
    return [sys.executable, "-m", "d4pg", *map(str, words), *(f"{name}={value!r}" for name, value in settings.items())]


def cli(*words, **settings):
    return subprocess.run(command(*words, **settings), capture_output=True, text=True, env=ENVIRONMENT, timeout=240)


def start(*words, **settings):
    with open("log", "w") as log:
        return subprocess.Popen(command(*words, **settings), stderr=log, env=ENVIRONMENT, start_new_session=True)


def python(code):
    Path("script.py").write_text(code)
    return subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, env=ENVIRONMENT, timeout=240)


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value


def gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def rows(path):
    return list(csv.DictReader(Path(path).open())) if Path(path).exists() else []


def read_json(path):
    return json.loads(Path(path).read_text())


def scalars(folder, tag):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder), purge_orphaned_data=False).Reload()
    return [(event.step, event.value) for event in events.Scalars(tag)]


def finish(work):
    try:
        while True:
            next(work)
    except StopIteration as done:
        return done.value


def source_of(env, **kwargs):
    return EnvSource.pack(canonical_name(env), env, kwargs)


def simulator_of(env, controls=None, **kwargs):
    return source_of(env, **kwargs).make(controls or Controls())


class Rig:
    """One agent and one learner, with nothing between them."""

    def __init__(self, packer=None, index=0, **given):
        self.settings = s = resolve({"NUM_AGENTS": 1, "REPLAY_MEM_SIZE": 5000, **given}, "", stock=False)
        self.algorithm = ALGORITHMS[s.ALGO]
        source = source_of(s.ENV, **s.ENV_KWARGS)
        self.task = source.make(Controls.of(s)).task
        seed = np.random.SeedSequence(index)
        self.agent = Agent(source, s, index, seed, self.algorithm.exploration, packer or self.algorithm.packer)
        self.learner = self.algorithm.make_learner(s, self.task)

    def collect(self, steps=None, at_random=False):
        job = Collect(steps or self.learner.pace.job_steps, at_random)
        return finish(self.agent.run(job, None if at_random else self.learner.acting_network()))

    def feed(self, steps=None, at_random=False):
        self.learner.take(0, self.collect(steps, at_random))

    def train(self, calls):
        self.feed(200, at_random=True)
        for call in range(calls):
            self.feed()
            self.learner.update(self.learner.pace.updates_per_call, call / calls)

    def shake(self):
        """Random weights everywhere, so that no layer is near zero or the identity."""
        rng = np.random.default_rng(1)
        self.feed(100, at_random=True)
        for group in ("online", "target"):
            for variable in self.learner.variables().get(group, ()):
                spread = 0.5 / np.sqrt(np.prod(variable.shape[:-1])) if variable.shape.rank > 1 else 0.1
                variable.assign_add(rng.normal(0, spread, variable.shape).astype(np.float32))
        return self

    def save(self, path="policy.npz"):
        s = self.settings
        about = (s.ALGO, canonical_name(s.ENV), to_json(s.ENV_KWARGS), s.DISCOUNT_RATE)
        StoredPolicy(self.learner.policy_network(), self.task, *about).write(Path(path))
        return Path(path)


def raw_rollouts(settings, task):
    return lambda rollout, network: rollout


def rollout_of(rewards, endings=""):
    """One environment, whose observation is the step's number. An ending is t(erminated), l(imit) or x (spoilt)."""
    column = np.array(list(endings.ljust(len(rewards))))[:, None]
    numbers = np.arange(len(rewards), dtype=np.float32)[:, None, None]
    rewards, ended = np.array(rewards, np.float32)[:, None], (column == "t") | (column == "l")
    first = np.vstack([[True], column[:-1] != " "])
    flags = (first, column == "t", ended, column != "x")
    return Rollout(numbers, numbers, rewards, numbers + 0.5, *flags, rewards, numbers, numbers[..., :0])
