"""Policies with random weights for any task, made without TensorFlow or a simulator."""

import numpy as np
from gymnasium import spaces

from d4pg.policy import graph
from d4pg.policy.graph import apply, flatten, join, trace
from d4pg.policy.network import Network, Normaliser
from d4pg.policy.preprocessing import Preprocessing
from d4pg.policy.spaces import describe
from d4pg.policy.stored import StoredPolicy
from d4pg.policy.task import Task


def task_of(observation_space=None, action_space=None, masked=False, step_seconds=None, **preprocessing):
    """From Gymnasium's spaces, and fields of Preprocessing."""
    observation_space = spaces.Box(-np.inf, np.inf, (3,)) if observation_space is None else observation_space
    action_space = spaces.Box(0, 100, (1,)) if action_space is None else action_space
    preprocessing.setdefault("has_controller", preprocessing.get("residual") is not None)
    described = describe(observation_space, False), describe(action_space, True)
    return Task(*described, Preprocessing(**preprocessing), masked=masked, step_seconds=step_seconds)


def random_policy(task, seed=0, lstm=False, deterministic=True):
    """Its normaliser has means of about 0 and deviations of about 1, and clips at 10 of them."""
    rng, observer, size = np.random.default_rng(seed), task.observer, task.actions.size

    def weights(inputs, *shape):
        return np.float32(rng.standard_normal((inputs, *shape)) / np.sqrt(inputs))

    def dense(inputs, outputs):
        arrays = [weights(inputs, 8), weights(8), weights(8, outputs), weights(outputs) / 4]
        return trace(
            lambda x, w: [apply("tanh", x["features"] @ w[0] + w[1]) @ w[2] + w[3]], {"features": (inputs,)}, arrays
        )

    normalisers = {
        name: Normaliser.fixed(1 / 255 if name in observer.cameras else 1)
        for name in observer.for_actor + observer.for_critic
    }
    for name, shape in observer.shapes(observer.measured).items():
        mean = rng.uniform(-0.2, 0.2, shape) * (name not in observer.zero_at_rest)
        normalisers[name] = Normaliser(np.float32(mean), np.float32(rng.uniform(0.8, 1.2, shape)), np.array(10, "f"))
    trunk = trace(lambda x, _: [join([flatten(v) for v in x.values()])], observer.shapes(observer.for_actor))
    features, cell = observer.width(observer.for_actor), None
    if lstm:
        features, cell = 4, graph.lstm([weights(features, 16), weights(4, 16), weights(16)])
    critic = dense(features + observer.width(observer.for_critic) + size * deterministic, 3 if deterministic else 1)
    kind = {"support": np.float32([-1, 0, 1])} if deterministic else {"log_std": np.zeros(size, np.float32)}
    network = Network(task.actions, normalisers, trunk, dense(features, size), critic, cell, **kind)
    return StoredPolicy(network, task, "D4PG" if deterministic else "PPO", "Made-up-v0", {}, 0.99)
