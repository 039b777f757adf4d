"""Parts as a user would write them. Workers import this file, so it leaves TensorFlow out until it is needed."""

import numpy as np

import d4pg


def towards_a_half(batch, networks):
    import tensorflow as tf

    return 1000 * tf.reduce_mean(tf.square(networks.actor(batch.observations) - 0.5))


class Steady:
    """Always the same action, which shows how far the run has come."""

    def __init__(self, rng):
        self.resets = 0

    def reset(self, indices):
        self.resets += len(indices)

    def explore(self, actions, progress):
        assert self.resets and 0 <= progress <= 1 and np.abs(actions).max() <= 1
        return np.full_like(actions, 0.25)


class Broken(Steady):
    def explore(self, actions, progress):
        return actions + self.mistyped


class Counting(d4pg.Callback):
    def __init__(self):
        self.calls = []
        self.launches = 0

    def on_start(self, run):
        self.launches += 1
        self.calls.append("start")

    def on_update(self, run):
        self.calls.append("update")

    def on_evaluation(self, run, row):
        self.calls.append("evaluation")
        run.log("own/steps", row["env_steps"])

    def on_end(self, run):
        self.calls.append(run.status)

    def state(self):
        return self.launches

    def restore(self, state):
        self.launches = state


counting = Counting()
