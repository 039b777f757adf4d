"""ACER's targets and gradients, as pure functions. B is the batch, A the actions, T the time steps."""

import tensorflow as tf

from d4pg.replay.sequences import LARGEST_TD_ERROR


def retrace(
    rewards: tf.Tensor,
    discounts: tf.Tensor,
    next_values: tf.Tensor,
    taken_q: tf.Tensor,
    ratios: tf.Tensor,
    continues: tf.Tensor,
) -> tf.Tensor:
    """Retrace targets for Q with lambda 1 (Munos et al. 2016; Wang et al. 2017, equation 5). All are [T, B].

    Args:
        rewards: in the critic's unit.
        discounts: zero where the episode terminated.
        next_values: V of each step's successor, under the present policy.
        taken_q: Q of the action that was taken.
        ratios: that action's probability under the present policy, over that under the behaviour policy.
        continues: 1 where row t + 1 is the next step of the same episode, and otherwise 0.
    """
    errors = tf.clip_by_value(rewards + discounts * next_values - taken_q, -LARGEST_TD_ERROR, LARGEST_TD_ERROR)
    # Row t takes on row t + 1's correction, by this share. The last row has no later correction to take on.
    traces = discounts * continues * tf.minimum(1.0, tf.roll(ratios, -1, 0))
    corrections = tf.scan(
        lambda later, row: row[0] + row[1] * later,
        (tf.stop_gradient(errors), tf.stop_gradient(traces)),
        initializer=tf.zeros_like(errors[0]),
        reverse=True,
    )
    return tf.stop_gradient(taken_q) + corrections


def acer_direction(
    policy: tf.Tensor, behaviour: tf.Tensor, q: tf.Tensor, taken: tf.Tensor, targets: tf.Tensor, clip: float
) -> tf.Tensor:
    """ACER's policy gradient with respect to the probabilities (Wang et al. 2017, equation 9).

    The first term is the taken action's, with its importance weight truncated at `clip`. The second corrects that
    bias from the critic. The probabilities `policy` and `behaviour`, `q`, the one-hot `taken` and the result are
    [..., A]; the Retrace `targets` are [...].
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
