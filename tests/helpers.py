import collections
import copy
import csv
import functools
import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import d4pg
from d4pg.acting.actors import LawActor
from d4pg.acting.agent import Agent, extra_shapes, with_vector_size
from d4pg.acting.evaluator import finish
from d4pg.acting.jobs import Collect
from d4pg.acting.runner import Runner
from d4pg.algorithms.builtin import algorithm
from d4pg.config.settings import Settings
from d4pg.config.values import check_values
from d4pg.envs import naming
from d4pg.envs.naming import canonical_name
from d4pg.envs.simulator import Scenario
from d4pg.envs.source import EnvSource
from d4pg.errors import NonFinite
from d4pg.files import to_json
from d4pg.policy.preprocessing import Preprocessing
from d4pg.policy.stored import StoredPolicy
from d4pg.replay.transitions import Rollout
from d4pg.training.plan import as_json
from d4pg.training.resolve import resolve
from d4pg.training.resuming import ARCHITECTURE

TESTS = Path(__file__).parent
ROOT = TESTS.parent
__all__ = ["finish"]
ALGOS = ("D4PG", "PPO", "A3C", "ACER")  # one for each learner
ENVIRONMENT = {**os.environ, "PYTHONPATH": os.pathsep.join([str(TESTS), str(ROOT)])}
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


def _heed_signals():
    """The tests themselves may run under nohup, or in the background."""
    for number in (signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)


def start(*words, **settings):
    with open("log", "w") as log:
        options = {"stderr": log, "env": ENVIRONMENT, "start_new_session": True, "preexec_fn": _heed_signals}
        return subprocess.Popen(command(*words, **settings), **options)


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


def source_of(env, **kwargs):
    return EnvSource.pack(canonical_name(env), env, kwargs)


def simulators_of(env, controls=None, **kwargs):
    return source_of(env, **kwargs).make(controls or Preprocessing())


def simulator_of(env, controls=None, **kwargs):
    return Stepper(simulators_of(env, controls, **kwargs))


Stepped = collections.namedtuple("Stepped", "observation reward learning_reward terminated truncated info")


class Stepper(LawActor):
    """One simulator in the rollout loop, which a test steps by hand with actions in the simulator's own units."""

    def __init__(self, simulators):
        self.simulators, self.env = simulators, simulators.envs[0]

    @property
    def task(self):
        return self.simulators.task

    def choose(self, observations):
        raise AssertionError("the test chooses")

    def act(self, columns):
        self.actions = self.applied = self.given
        self.law.override(self.given)

    def reset(self, seed=None):
        scenarios = iter([Scenario(seed)])
        self.runner = Runner(self.simulators, self, lambda column: next(scenarios, Scenario()))
        if finish(self.runner._start_episodes(1)):
            raise NonFinite(self.simulators.warnings[-1])
        return self.observations[0]

    def step(self, action):
        actions = self.simulators.actions
        self.given = actions.from_numbers(actions.numbers_in(action)[None])
        step = finish(self.runner.step())
        ending = step.episodes[0].ending if step.episodes else None
        if ending == "non_finite":
            raise NonFinite(self.simulators.warnings[-1])
        ends = (ending == "terminated", ending == "time_limit")
        return Stepped(self.observations[0], step.rewards[0], step.learning_rewards[0], *ends, self.simulators.info(0))


class Rig:
    """One agent and one learner, with nothing between them."""

    def __init__(self, adder=None, index=0, monitors=(), **given):
        given = check_values(Settings, {"NUM_AGENTS": 1, "REPLAY_MEM_SIZE": 5000, **given})
        s = resolve(given, "", stock=False)
        self.algorithm = copy.copy(algorithm(s.ALGO))
        self.algorithm.adder = adder or self.algorithm.adder
        source = source_of(s.ENV, **s.ENV_KWARGS).with_controller(s.CONTROLLER)
        simulators = source.make(Preprocessing.of(s))
        if simulators.actions.choices:
            finish(simulators.start({0: Scenario(0)}))  # which shows whether it has masks
        self.task = simulators.task
        self.agent = Agent(
            source, self.task.preprocessing, s, index, np.random.SeedSequence(index), self.algorithm, monitors
        )
        self.extras = extra_shapes(self.task, monitors)
        self.settings = with_vector_size(s, self.task)

    @functools.cached_property
    def learner(self):
        return self.algorithm.make_learner(self.settings, self.task, self.extras)

    def collect(self, steps=None, warm_up=False):
        job = Collect(steps or self.learner.schedule.job_steps, warm_up, discount=self.settings.discount)
        return finish(self.agent.run(job, None if warm_up else self.learner.acting_network()))

    def feed(self, steps=None, warm_up=False):
        self.learner.take(0, self.collect(steps, warm_up))

    def train(self, calls):
        self.feed(200, warm_up=True)
        for call in range(calls):
            self.feed()
            self.learner.update(self.learner.schedule.updates_per_call, call / calls)

    def shake(self):
        """Random weights everywhere, so that no layer is near zero or the identity."""
        rng = np.random.default_rng(1)
        self.feed(100, warm_up=True)
        for group in ("online", "target"):
            for variable in self.learner.variables().get(group, ()):
                spread = 0.5 / np.sqrt(np.prod(variable.shape[:-1])) if variable.shape.rank > 1 else 0.1
                variable.assign_add(rng.normal(0, spread, variable.shape).astype(np.float32))
        return self

    def stored(self):
        s, name = self.settings, canonical_name(self.settings.ENV)
        architecture = {key: as_json(s, name)[key] for key in ARCHITECTURE}
        about = (
            self.algorithm.name,
            name,
            to_json(s.ENV_KWARGS),
            s.discount,
            {},
            architecture,
            naming.provenance(name),
        )
        return StoredPolicy(self.learner.policy_network(), self.task, *about)

    def save(self, path="policy.npz"):
        self.stored().write(Path(path))
        return Path(path)

    def mean_return(self, episodes=30, **loading):
        """Through load_policy, on an environment of its own."""
        s, policy, total = self.settings, d4pg.load_policy(self.save(), **loading), 0.0
        env = simulator_of(s.ENV, **s.ENV_KWARGS).env
        for seed in range(episodes):
            (observation, info), over = env.reset(seed), False
            policy.reset()
            while not over:
                observation, reward, *ends, info = env.step(policy(observation, mask=env.mask(info, observation)))
                total, over = total + reward, any(ends)
        return total / episodes


def raw_rollouts(settings, task):
    return lambda rollout, network: rollout


def rollout_of(rewards, endings=""):
    """One environment, whose observation is the step's number. An ending is t(erminated), l(imit) or x (spoilt)."""
    column = np.array(list(endings.ljust(len(rewards))))[:, None]
    numbers = np.arange(len(rewards), dtype=np.float32)[:, None, None]
    rewards, ended = np.array(rewards, np.float32)[:, None], (column == "t") | (column == "l")
    first = np.vstack([[True], column[:-1] != " "])
    flags = (first, column == "t", ended, column != "x")
    before, after = (own.view([("vector", np.float32, (1,))])[..., 0] for own in (numbers, numbers + 0.5))
    return Rollout(before, numbers, rewards, after, *flags, numbers, numbers[..., :0])


def rewritten(path, output="changed.npz", **changes):
    """A copy of an archive, with other arrays or other fields in its header."""
    with np.load(path) as original:
        arrays = dict(original)
    header = json.loads(arrays["header"].tobytes()) | changes.pop("header", {})
    np.savez(output, **arrays | changes | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)})
    return output


def skip_without_its_extra(env):
    """These extras have no wheels for some Pythons and processors."""
    for word, module in (("dm_control", "dm_control"), ("Lander", "Box2D"), ("Bipedal", "Box2D")):
        if word in env and not importlib.util.find_spec(module):
            pytest.skip(f"{module} is not installed")
