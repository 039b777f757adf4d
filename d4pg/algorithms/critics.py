"""The kinds of critic: what the outputs of its last layer mean, and how they learn. B is the batch."""

import abc
import dataclasses
import inspect
import math
from typing import Any

import numpy as np
import tensorflow as tf

from d4pg.algorithms import losses
from d4pg.algorithms.support import EvenSupport, FocusedSupport, carry_over
from d4pg.config.settings import Settings
from d4pg.console import warn
from d4pg.errors import Refusal
from d4pg.files import Json
from d4pg.policy.network import Network
from d4pg.replay.statistics import Moments, Span, Statistics
from d4pg.user_code import find_callable

_LONGEST_HORIZON = 1e4  # which stands for a discount of 1
_BOOST, _BOOST_UPDATES = 6.0, 400
_OVERFLOW_UPDATES = 256  # over which the mass beyond the edges is averaged
_CLIPPING = 0.1  # the share of the targets' mass beyond a given bound that earns a warning


class Critic(abc.ABC):
    """Subclass it with `outputs`, `value`, `target` and `loss`, and give the subclass as CRITIC.

    Those three methods are compiled. In them, rewards and values are in the critic's own unit, which is the usual size
    of a return, or 1 / REWARD_SCALE if that is given.

    Attributes:
        outputs: The width of the network's last layer.
        settings: The run's.
    """

    outputs = 1

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        # A return in the reward's units is `origin + unit * value`. Both change between compiled calls.
        self.origin = 0.0
        self.unit = 1 / (settings.REWARD_SCALE or 1)

    @abc.abstractmethod
    def value(self, outputs: tf.Tensor) -> tf.Tensor:
        """The expected return, from [B, outputs] to [B]."""

    @abc.abstractmethod
    def target(self, rewards: tf.Tensor, discounts: tf.Tensor, next_outputs: tf.Tensor) -> tf.Tensor:
        """What the critic should say of each transition, from [B] rewards and discounts and the target network."""

    @abc.abstractmethod
    def loss(self, outputs: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
        """Each transition's loss, [B]. No gradient reaches `target`."""

    def priorities(self, row_losses: tf.Tensor) -> tf.Tensor:
        """Each transition's priority in the replay, [B]."""
        return row_losses

    def objective(self, values: tf.Tensor) -> tf.Tensor:
        """What the actor maximises. Unless REWARD_SCALE is given, one step's usual reward adds about 1 to it."""
        return values if self.settings.REWARD_SCALE else values * _horizon(self.settings.discount)

    def diagnostics(self, rewards: tf.Tensor, discounts: tf.Tensor, next_outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        """Further tensors for `digest`, by name. Those that are one number are logged."""
        return {}

    # The rest runs between compiled calls.

    def attach(self, last_layers: list[list[tf.Variable]], moments: list[tf.Variable]) -> None:  # noqa: B027
        """Is given the kernel and the bias of each network's last layer, and the optimiser's moments for them."""

    def prepare(self, statistics: Statistics, discount: float) -> None:
        """Follows the scale of the returns that have been seen."""
        if self.settings.REWARD_SCALE is None:
            inverse_size = float(statistics.returns.about_zero().inverse_deviation()[0])
            self.unit = 1 / inverse_size if inverse_size else 1.0

    def digest(self, first_rewards: np.ndarray, results: dict[str, np.ndarray]) -> dict[str, float]:
        """Takes in a compiled call's one-step rewards and its results. Returns numbers to log."""
        return {}

    def rate_factor(self, updates: int) -> float:
        """A factor on the learning rate, after this many updates."""
        return 1.0

    def for_policy(self, reward_gain: float) -> dict[str, Any] | None:
        """The fields of a `Network` that let it read the outputs, or None if a policy file cannot say how."""
        return None

    def inherit(self, network: Network, reward_gain: float, statistics: Statistics, steps: int) -> Statistics:
        """Notes that the weights are START_FROM's. Returns statistics that keep their meaning for so many `steps`."""
        inverse_size = np.array([1 / abs(network.value_unit * reward_gain)])
        return dataclasses.replace(statistics, returns=Moments.giving(0 * inverse_size, inverse_size, steps))

    def state(self) -> Json:
        return {"unit": self.unit}

    def restore(self, state: Json) -> None:
        self.unit = state["unit"]


class ScalarCritic(Critic):
    """The expected return, learnt by its squared error, as in DDPG."""

    def value(self, outputs: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(outputs, -1)

    def target(self, rewards: tf.Tensor, discounts: tf.Tensor, next_outputs: tf.Tensor) -> tf.Tensor:
        return rewards[:, None] + discounts[:, None] * next_outputs

    def loss(self, outputs: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
        return tf.square(outputs - target)[:, 0]

    def priorities(self, row_losses: tf.Tensor) -> tf.Tensor:
        return tf.sqrt(row_losses)  # the absolute TD error

    def for_policy(self, reward_gain: float) -> dict[str, Any] | None:
        is_read_alike = type(self).value is ScalarCritic.value
        return {"value_unit": self.unit / reward_gain} if is_read_alike else None


class QuantileCritic(ScalarCritic):
    """NUM_ATOMS equally likely quantiles of the return (Dabney et al. 2018)."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.outputs = settings.NUM_ATOMS

    def loss(self, outputs: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
        return losses.quantile_loss(outputs, target)

    def priorities(self, row_losses: tf.Tensor) -> tf.Tensor:
        return row_losses


class CategoricalCritic(Critic):
    """Logits over NUM_ATOMS fixed returns, as in D4PG. Values are in the reward's units, from the support's centre."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.outputs = settings.NUM_ATOMS
        low, high = (None if bound is None else bound * self.unit for bound in (settings.V_MIN, settings.V_MAX))
        self.unit = 1.0
        self._is_focused = settings.ATOM_SPACING == "focused" and low is None and high is None
        self.support = FocusedSupport(self.outputs) if self._is_focused else EvenSupport(self.outputs, low, high)
        self._atoms = tf.Variable(np.zeros(self.outputs, np.float32))  # less the centre
        self._scale_and_gain = tf.Variable(np.ones(2, np.float32))
        self._inherited_atoms: np.ndarray | None = None  # START_FROM's, until the first update
        self._overflow_sum = np.zeros(2)  # of the mass below and above the support
        self._overflow_updates = 0
        self._has_warned = False

    def value(self, outputs: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.nn.softmax(outputs) * self._atoms, -1)

    def target(self, rewards: tf.Tensor, discounts: tf.Tensor, next_outputs: tf.Tensor) -> tf.Tensor:
        returns = rewards[:, None] + discounts[:, None] * self._atoms
        return losses.project(returns, tf.nn.softmax(next_outputs), self._atoms.value())

    def loss(self, outputs: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
        return losses.categorical_loss(target, outputs)

    def objective(self, values: tf.Tensor) -> tf.Tensor:
        """On a focused support values are compressed, so that every state counts about equally."""
        scale, gain = tf.unstack(self._scale_and_gain)
        return gain * (tf.asinh(values / scale) if self._is_focused else values / scale)

    def diagnostics(self, rewards: tf.Tensor, discounts: tf.Tensor, next_outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        atoms, probabilities = self._atoms.value(), tf.nn.softmax(next_outputs)
        returns = rewards[:, None] + discounts[:, None] * atoms
        # A return that stays on an edge atom must not count as beyond it through rounding.
        is_below = returns < atoms[0] - 0.01 * (atoms[1] - atoms[0])
        is_above = returns > atoms[-1] + 0.01 * (atoms[-1] - atoms[-2])
        return {
            "support/mass_below": tf.reduce_sum(tf.where(is_below, probabilities, 0.0)) / rewards.shape[0],
            "support/mass_above": tf.reduce_sum(tf.where(is_above, probabilities, 0.0)) / rewards.shape[0],
            "target_means": tf.reduce_sum(probabilities * tf.clip_by_value(returns, atoms[0], atoms[-1]), -1),
        }

    def attach(self, last_layers: list[list[tf.Variable]], moments: list[tf.Variable]) -> None:
        self._last_layers = last_layers
        self._moments = moments

    def atoms(self) -> np.ndarray:
        """The returns that the networks' logits now stand for."""
        return self.support.atoms() if self._inherited_atoms is None else self._inherited_atoms

    def prepare(self, statistics: Statistics, discount: float) -> None:
        """Lets the support cover the returns seen, and rewrites the last layers where the atoms jump."""
        support = self.support
        old_atoms, old_bounds, was_provisional = self.atoms(), support.bounds, support.provisional
        support.cover(statistics, _horizon(discount), self._take_overflow())
        if self._inherited_atoms is not None:
            self._inherited_atoms = None
            self.move_atoms(old_atoms, support.atoms())
        elif isinstance(support, FocusedSupport):  # it moves slowly enough for the critic to follow by learning
            if was_provisional and not support.provisional:
                for _, bias in self._last_layers:
                    bias.assign(support.prior())
        elif not was_provisional and support.bounds != old_bounds:
            self.move_atoms(old_atoms, support.atoms())
        self.origin = support.centre
        self._atoms.assign((support.atoms() - support.centre).astype(np.float32))
        self._scale_and_gain.assign(np.array(support.scale_and_gain(), np.float32))

    def move_atoms(self, old: np.ndarray, new: np.ndarray) -> None:
        """Rewrites the last layers, so that they predict on the new atoms what they did on the old."""
        matrix, offset = carry_over(old, new)
        for kernel, bias in self._last_layers:
            kernel.assign(kernel.numpy() @ matrix)
            bias.assign(bias.numpy() @ matrix + offset)
        for moment in self._moments:
            moment.assign(moment.numpy() @ matrix)

    def digest(self, first_rewards: np.ndarray, results: dict[str, np.ndarray]) -> dict[str, float]:
        updates, atoms = len(results["target_means"]), self.atoms()
        self._overflow_sum += (results["support/mass_below"].sum(), results["support/mass_above"].sum())
        self._overflow_updates += updates
        self.support.focus(first_rewards, results["target_means"][-1], updates)
        return {"support/low": atoms[0], "support/high": atoms[-1]}

    def rate_factor(self, updates: int) -> float:
        """On a focused support, a new critic's logits have far to go."""
        is_boosted = self._is_focused and self.settings.START_FROM is None
        return 1 + _BOOST * math.exp(-updates / _BOOST_UPDATES) if is_boosted else 1.0

    def for_policy(self, reward_gain: float) -> dict[str, Any] | None:
        return {"support": self.atoms() / reward_gain}

    def inherit(self, network: Network, reward_gain: float, statistics: Statistics, steps: int) -> Statistics:
        assert network.support is not None
        self._inherited_atoms = network.support * reward_gain
        return dataclasses.replace(statistics, return_span=Span.of(self._inherited_atoms))

    def state(self) -> Json:
        state = {"support": self.support.state(), "edges": [self._overflow_updates, *self._overflow_sum.tolist()]}
        return state | ({} if self._inherited_atoms is None else {"inherited_atoms": self._inherited_atoms.tolist()})

    def restore(self, state: Json) -> None:
        self.support.restore(state["support"])
        self._overflow_updates = state["edges"][0]
        self._overflow_sum = np.array(state["edges"][1:])
        self._inherited_atoms = np.array(state["inherited_atoms"]) if "inherited_atoms" in state else None

    def _take_overflow(self) -> tuple[float, float]:
        """The mean mass below and above the support, once enough updates have been made to judge it."""
        if self._overflow_updates < _OVERFLOW_UPDATES:
            return 0.0, 0.0
        below, above = (self._overflow_sum / self._overflow_updates).tolist()
        self._overflow_sum = np.zeros(2)
        self._overflow_updates = 0
        for name, given, mass in zip(("V_MIN", "V_MAX"), self.support.given, (below, above), strict=True):
            if given is not None and mass > _CLIPPING and not self._has_warned:
                self._has_warned = True
                warn(
                    f"{name} is clipping the critic: {mass:.0%} of its targets' mass lies beyond it. If it was meant "
                    "for scaled rewards, give that factor as REWARD_SCALE, such as 0.01. Otherwise widen it, or leave "
                    "out V_MIN and V_MAX to have the range found."
                )
        return below, above


_BY_NAME = {"categorical": CategoricalCritic, "scalar": ScalarCritic, "quantile": QuantileCritic}


def critic_for(settings: Settings) -> Critic:
    """The critic that CRITIC names."""
    given = settings.CRITIC
    kind = _BY_NAME[given] if isinstance(given, str) and given in _BY_NAME else find_callable(given, "CRITIC")
    if not (inspect.isclass(kind) and issubclass(kind, Critic)):
        raise Refusal(f"CRITIC must be one of {', '.join(_BY_NAME)} or a subclass of d4pg.Critic, not {kind!r:.80}.")
    if inspect.isabstract(kind):
        raise Refusal(f"CRITIC's class, {kind.__name__}, must define {' and '.join(sorted(kind.__abstractmethods__))}.")
    return kind(settings)


def _horizon(discount: float) -> float:
    return 1 / max(1 - discount, 1 / _LONGEST_HORIZON)
