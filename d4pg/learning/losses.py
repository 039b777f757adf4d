"""Losses and targets as pure functions. B is the batch, A the atoms or actions, T the time steps."""

import tensorflow as tf


def project(
    probabilities: tf.Tensor, rewards: tf.Tensor, discounts: tf.Tensor, low: tf.Tensor, high: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """The distribution of reward + discount * Z, moved back onto Z's atoms (Bellemare et al. 2017).

    probabilities [B, A] are over evenly spaced atoms from low to high; rewards and discounts are [B].
    Returns the target [B, A], and where each atom landed [B, A], counted in atoms and not yet clipped.
    """
    batch, atoms = probabilities.shape
    spacing = (high - low) / (atoms - 1)
    landed = ((rewards + (discounts - 1) * low) / spacing)[:, None] + discounts[:, None] * tf.range(float(atoms))
    inside = tf.clip_by_value(landed, 0, atoms - 1)
    # The lower neighbour is never the last atom, so the two shares always sum to 1.
    lower = tf.minimum(tf.floor(inside), atoms - 2)
    upper_mass = probabilities * (inside - lower)
    bins = tf.cast(lower, tf.int32) + tf.range(batch)[:, None] * atoms
    masses = tf.stack([probabilities - upper_mass, upper_mass], -1)
    sums = tf.reshape(tf.math.unsorted_segment_sum(masses, bins, batch * atoms), (batch, atoms, 2))
    return tf.stop_gradient(sums[..., 0] + tf.pad(sums[:, :-1, 1], [[0, 0], [1, 0]])), landed


def categorical_divergence(target: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """KL(target || softmax(logits)), [B, A] to [B]: the cross-entropy less what no critic could remove."""
    target = tf.stop_gradient(target)
    return tf.reduce_sum(target * (tf.math.log(target + 1e-12) - tf.nn.log_softmax(logits)), -1)


def clipped_surrogate(ratios: tf.Tensor, advantages: tf.Tensor, clip_range: float) -> tf.Tensor:
    """PPO's clipped objective, negated (Schulman et al. 2017, equation 7). Any shape."""
    advantages = tf.stop_gradient(advantages)
    return -tf.minimum(ratios * advantages, tf.clip_by_value(ratios, 1 - clip_range, 1 + clip_range) * advantages)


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


def masked_mean(values: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    weights = tf.cast(mask, tf.float32)
    return tf.reduce_sum(tf.where(mask, values, 0.0)) / tf.maximum(tf.reduce_sum(weights), 1)
