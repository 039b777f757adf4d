"""The distributional critic: its networks, its optimiser, and the support on which it predicts returns.

Inside the compiled update, rewards and values are measured from the support's centre. B is the batch and A the atoms.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from d4pg.algorithms.d4pg import losses
from d4pg.algorithms.d4pg.config import D4PGConfig
from d4pg.algorithms.d4pg.networks import Networks
from d4pg.algorithms.d4pg.support import EvenSupport, FocusedSupport, Grid, carry_over
from d4pg.config.settings import Settings
from d4pg.console import warn
from d4pg.files import Json
from d4pg.networks.builder import Tensors
from d4pg.networks.optimiser import Adam, Soap
from d4pg.replay.statistics import Span, Statistics

_BOOST, _BOOST_UPDATES = 6.0, 400
_OVERFLOW_UPDATES = 256  # over which the mass beyond the edges is averaged
_CLIPPING = 0.1  # the share of the targets' mass beyond a given bound that earns a warning
_LONGEST_HORIZON = 1e4  # which stands for a discount of 1


class Target(NamedTuple):
    probabilities: tf.Tensor  # [B, A]
    overflow: tf.Tensor  # [2]: the shares of the mass that fell below the first atom, and above the last


class Critic:
    """`target`, `update`, `value` and `transformed` run inside the compiled update, and the rest between calls."""

    def __init__(self, config: D4PGConfig, online: Networks, target: Networks, support: EvenSupport) -> None:
        self._online, self._target, self.support, self._l2 = online, target, support, config.critic_l2
        optimiser = Soap if config.uses_soap else Adam
        # The trunk learns from the critic's loss alone.
        self.optimiser = optimiser(online.trunk.trainable + online.critic.trainable, decay=config.weight_decay)
        self._overflow_sum, self._overflow_updates = np.zeros(2), 0
        self._inherited_atoms: np.ndarray | None = None  # START_FROM's, until the first update
        self._is_boosted = isinstance(support, FocusedSupport) and not config.starts_trained
        self._has_warned = False

    def target(self, rewards: tf.Tensor, discounts: tf.Tensor, next_logits: tf.Tensor, grid: Grid) -> Target:
        """The distribution of reward + discount * Z on the atoms, where Z has `next_logits`. Rewards are [B]."""
        probabilities = tf.nn.softmax(next_logits)
        returns = rewards[:, None] + discounts[:, None] * grid.atoms
        # A return that stays on an edge atom must not count as beyond it through rounding.
        lowest = grid.atoms[0] - 0.01 * (grid.atoms[1] - grid.atoms[0])
        highest = grid.atoms[-1] + 0.01 * (grid.atoms[-1] - grid.atoms[-2])
        overflow = [tf.reduce_sum(tf.where(side, probabilities, 0.0)) for side in (returns < lowest, returns > highest)]
        return Target(losses.project(returns, probabilities, grid.atoms), tf.stack(overflow) / rewards.shape[0])

    def update(
        self, observations: Tensors, actions: tf.Tensor, target: Target, weights: tf.Tensor, rate: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """One gradient step. Returns the features, the logits [B, A] and each row's loss [B] from before it."""
        online, variables = self._online, self.optimiser.weights
        with tf.GradientTape() as tape:
            features = online.features(observations)
            logits = online.logits(features, observations, actions, training=True)
            errors = losses.critic_loss(target.probabilities, logits)
            loss = tf.reduce_mean(weights * errors) + online.critic.penalty()
            if self._l2:
                loss += self._l2 * tf.add_n([tf.nn.l2_loss(kernel) for kernel in variables if kernel.shape.rank > 1])
        self.optimiser.apply(tape.gradient(loss, variables), rate)
        online.critic.constrain()
        return features, logits, errors

    def value(self, logits: tf.Tensor, grid: Grid) -> tf.Tensor:
        """The mean return, from [B, A] to [B]."""
        return tf.reduce_sum(tf.nn.softmax(logits) * grid.atoms, -1)

    def transformed(self, values: tf.Tensor, grid: Grid) -> tf.Tensor:
        """What the actor maximises: values without a unit, and compressed so that every state counts about equally."""
        scaled = values / grid.scale
        return grid.gain * (tf.asinh(scaled) if isinstance(self.support, FocusedSupport) else scaled)

    def rate_boost(self, updates: int) -> float:
        """A factor on the learning rate. On a focused support, a new critic's logits have far to go."""
        return 1 + _BOOST * math.exp(-updates / _BOOST_UPDATES) if self._is_boosted else 1.0

    def atoms(self) -> np.ndarray:
        """The returns that the networks' logits now stand for."""
        return self.support.atoms() if self._inherited_atoms is None else self._inherited_atoms

    def inherit(self, atoms: np.ndarray, statistics: Statistics) -> Statistics:
        """Notes that the networks were loaded with these atoms. Returns statistics whose returns cover them."""
        self._inherited_atoms = atoms
        return dataclasses.replace(statistics, return_span=Span.of(atoms))

    def fit_support(self, statistics: Statistics, discount: float) -> None:
        """Lets the support cover the returns seen, and rewrites the last layer where the atoms jump."""
        support = self.support
        old_atoms, old_bounds, was_provisional = self.atoms(), support.bounds, support.provisional
        support.cover(statistics, 1 / max(1 - discount, 1 / _LONGEST_HORIZON), self._take_overflow())
        if self._inherited_atoms is not None:
            self._inherited_atoms = None
            self.move_atoms(old_atoms, support.atoms())
        elif isinstance(support, FocusedSupport):  # it moves slowly enough for the critic to follow by learning
            if was_provisional and not support.provisional:
                for networks in (self._online, self._target):
                    networks.critic.variables[-1].assign(support.prior())
        elif not was_provisional and support.bounds != old_bounds:
            self.move_atoms(old_atoms, support.atoms())

    def move_atoms(self, old: np.ndarray, new: np.ndarray) -> None:
        """Rewrites the last layers, so that they predict on the new atoms what they did on the old."""
        matrix, offset = carry_over(old, new)
        for networks in (self._online, self._target):
            kernel, bias = networks.critic.variables[-2:]
            kernel.assign(kernel.numpy() @ matrix)
            bias.assign(bias.numpy() @ matrix + offset)
        for moment in self.optimiser.means[-2:] + self.optimiser.squares[-2:]:
            moment.assign(moment.numpy() @ matrix)

    def add_overflow(self, mean: np.ndarray, updates: int) -> None:
        """Takes in the mean `Target.overflow` of this many updates."""
        self._overflow_sum += updates * mean
        self._overflow_updates += updates

    def state(self) -> Json:
        state = {"support": self.support.state(), "edges": [self._overflow_updates, *self._overflow_sum.tolist()]}
        return state | ({} if self._inherited_atoms is None else {"inherited_atoms": self._inherited_atoms.tolist()})

    def restore(self, state: Json) -> None:
        self.support.restore(state["support"])
        self._overflow_updates, self._overflow_sum = state["edges"][0], np.array(state["edges"][1:])
        self._inherited_atoms = np.array(state["inherited_atoms"]) if "inherited_atoms" in state else None

    def _take_overflow(self) -> tuple[float, float]:
        """The mean overflow once enough updates have been made to judge it, and otherwise none."""
        if self._overflow_updates < _OVERFLOW_UPDATES:
            return 0.0, 0.0
        below, above = (self._overflow_sum / self._overflow_updates).tolist()
        self._overflow_sum, self._overflow_updates = np.zeros(2), 0
        for name, given, mass in zip(("V_MIN", "V_MAX"), self.support.given, (below, above), strict=True):
            if given is not None and mass > _CLIPPING and not self._has_warned:
                self._has_warned = True
                warn(
                    f"{name} is clipping the critic: {mass:.0%} of its targets' mass lies beyond it. Widen it, "
                    "or leave out V_MIN and V_MAX to have the range found."
                )
        return below, above


def support_for(settings: Settings) -> EvenSupport:
    """Rewards are learnt as they are, so V_MIN and V_MAX are brought to their units."""
    s = settings
    low, high = (None if bound is None else bound / (s.REWARD_SCALE or 1) for bound in (s.V_MIN, s.V_MAX))
    if s.ATOM_SPACING == "focused" and low is None and high is None:
        return FocusedSupport(s.NUM_ATOMS)
    return EvenSupport(s.NUM_ATOMS, low, high)
