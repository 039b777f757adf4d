"""ACER's targets and gradients, as pure functions. B is the batch, A the actions, T the time steps."""

import tensorflow as tf


def retrace(
    rewards: tf.Tensor,
    discounts: tf.Tensor,
    next_values: tf.Tensor,
    taken_q: tf.Tensor,
    ratios: tf.Tensor,
    continues: tf.Tensor,
) -> tf.Tensor:
    """Retrace targets with lambda 1 (Munos et al. 2016). All are [T, B].

    `continues` is 1 where row t + 1 is the next step of the same episode.
    """

    def earlier(later: tuple[tf.Tensor, tf.Tensor], row: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, tf.Tensor]:
        reward, discount, next_value, q, ratio, goes_on = row
        target = reward + discount * (next_value + goes_on * later[1])
        return target, tf.minimum(1.0, ratio) * (target - q)

    rows = tuple(tf.stop_gradient(part) for part in (rewards, discounts, next_values, taken_q, ratios, continues))
    return tf.scan(earlier, rows, (tf.zeros_like(rewards[0]),) * 2, reverse=True)[0]


def acer_direction(
    policy: tf.Tensor, behaviour: tf.Tensor, q: tf.Tensor, taken: tf.Tensor, targets: tf.Tensor, clip: float
) -> tf.Tensor:
    """ACER's policy gradient with respect to the probabilities (Wang et al. 2017, equation 9).

    policy, behaviour, q and the one-hot `taken` are [..., A]; the Retrace targets are [...].
    """
    values = tf.reduce_sum(policy * q, -1, keepdims=True)
    ratios = policy / behaviour
    truncated = taken * tf.minimum(clip, ratios) * (targets[..., None] - values) / policy
    correction = tf.nn.relu(1 - clip / ratios) * (q - values)
    return truncated + correction


def within_trust_region(direction: tf.Tensor, kl_gradient: tf.Tensor, bound: float) -> tf.Tensor:
    """The nearest z to `direction` with kl_gradient . z <= bound (Wang et al. 2017, equation 12). [..., A]."""
    excess = tf.nn.relu(tf.reduce_sum(kl_gradient * direction, -1, keepdims=True) - bound)
    return direction - excess / tf.reduce_sum(tf.square(kl_gradient), -1, keepdims=True) * kl_gradient
