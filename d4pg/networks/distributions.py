"""The action distribution of PPO, A3C and ACER. No other module imports TensorFlow Probability."""

import tensorflow as tf

from d4pg.networks import startup
from d4pg.networks.heads import Heads

with startup.lean_imports():
    from tensorflow_probability import distributions as tfd


class ActionDistribution:
    """An independent Gaussian for each continuous column of the action, and a categorical for each choice.

    Args:
        heads: which columns are continuous, and which belong to each choice.
        outputs: the actor's, [..., columns]: means in the continuous columns, and masked logits in the others.
        log_std: the Gaussians' log standard deviations, [columns]. Those of other columns are ignored.

    Every method returns one number for each action: [...].
    """

    def __init__(self, heads: Heads, outputs: tf.Tensor, log_std: tf.Tensor) -> None:
        self._heads = heads
        # Each part's batch shape ends in an axis that the methods sum over: continuous columns, or choices.
        self._parts: dict[str, tfd.Distribution] = {}
        if heads.has_continuous:
            stddev = tf.exp(heads.continuous_columns(log_std))
            self._parts["continuous"] = tfd.Normal(heads.continuous_columns(outputs), stddev)
        if heads.has_choices:
            self._parts["choices"] = tfd.Categorical(logits=heads.by_choice(outputs))

    def log_prob(self, actions: tf.Tensor) -> tf.Tensor:
        """`actions` are [..., columns], with each choice one-hot."""
        terms = []
        if "continuous" in self._parts:
            terms.append(self._parts["continuous"].log_prob(self._heads.continuous_columns(actions)))
        if "choices" in self._parts:
            terms.append(self._parts["choices"].log_prob(tf.argmax(self._heads.by_choice(actions), -1, tf.int32)))
        return _total(terms)

    def entropy(self) -> tf.Tensor:
        return _total([part.entropy() for part in self._parts.values()])

    def kl_divergence(self, other: "ActionDistribution") -> tf.Tensor:
        """KL(self || other)."""
        return _total([part.kl_divergence(other._parts[name]) for name, part in self._parts.items()])

    def probabilities(self) -> tf.Tensor:
        """Each option's, [..., options], where the action is a single choice."""
        return self._parts["choices"].probs_parameter()[..., 0, :]


def _total(terms: list[tf.Tensor]) -> tf.Tensor:
    return tf.add_n([tf.reduce_sum(term, -1) for term in terms])
