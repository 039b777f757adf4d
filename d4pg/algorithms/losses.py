"""D4PG's maths, as pure functions. B is the batch, A the atoms, and C the columns of an action."""

import tensorflow as tf

_TREMOR = 0.3  # in half ranges: the change of action at which the smoothness loss turns logarithmic


def project(returns: tf.Tensor, probabilities: tf.Tensor, atoms: tf.Tensor) -> tf.Tensor:
    """Moves a distribution onto `atoms`, which may be unevenly spaced (Bellemare, Dabney and Munos 2017).

    Each mass is shared between its two neighbouring atoms linearly in value, which keeps the mean. A mass beyond the
    first or the last atom goes to that atom.

    Args:
        returns: [B, A], where each mass lies.
        probabilities: [B, A], the masses.
        atoms: [A], rising.

    Returns:
        [B, A], the probability of each atom.
    """
    # [B, gap, mass]: the share of each mass that goes to the atom below each gap, or to any lower one.
    above, widths = atoms[1:, None], atoms[1:, None] - atoms[:-1, None]
    shares = tf.clip_by_value((above - returns[:, None]) * (1 / widths), 0, 1)
    cumulative = tf.reduce_sum(probabilities[:, None] * shares, -1)
    upper = tf.pad(cumulative, [[0, 0], [0, 1]], constant_values=1.0)
    lower = tf.pad(cumulative, [[0, 0], [1, 0]])
    return tf.maximum(upper - lower, 0.0)


def categorical_loss(target: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """KL(target || softmax(logits)), from [B, A] to [B].

    It has the gradient of the cross-entropy of Barth-Maron et al. (2018). Unlike that, it is zero for a perfect
    critic, so it also serves as the priority.
    """
    target = tf.stop_gradient(target)
    return tf.reduce_sum(target * (tf.math.log(target + 1e-12) - tf.nn.log_softmax(logits)), -1)


def quantile_loss(quantiles: tf.Tensor, samples: tf.Tensor) -> tf.Tensor:
    """The quantile regression loss (Dabney et al. 2018, equation 8), from [B, N] and [B, M] to [B].

    Quantile i stands for the level (i + 1/2) / N. The loss is the mean over all pairs of a quantile and a sample.
    """
    count = quantiles.shape[-1]
    levels = (tf.range(count, dtype=tf.float32)[:, None] + 0.5) / count
    errors = tf.stop_gradient(samples)[:, None, :] - quantiles[:, :, None]
    return tf.reduce_mean(tf.maximum(levels * errors, (levels - 1) * errors), [1, 2])


def saturation_loss(outputs: tf.Tensor, margin: float) -> tf.Tensor:
    """The mean square by which the outputs before tanh, [B, C], exceed `margin`. A saturated actor has no gradient."""
    return tf.reduce_mean(tf.square(tf.nn.relu(tf.abs(outputs) - margin)))


def smoothness_loss(changes: tf.Tensor) -> tf.Tensor:
    """The temporal term of CAPS (Mysore et al. 2021), for changes of action [B, C] in half ranges.

    It is t^2 log(1 + (change / t)^2): quadratic for small changes, and logarithmic for large ones such as a stride.
    """
    return tf.reduce_mean(_TREMOR**2 * tf.math.log1p(tf.square(changes / _TREMOR)))


def ranking_loss(logit_gaps: tf.Tensor, value_gaps: tf.Tensor, has_rival: tf.Tensor) -> tf.Tensor:
    """The actor's loss for discrete actions, which have no gradient: logit gaps regress on the critic's value gaps.

    Args:
        logit_gaps: [B], the logit of another option less that of the chosen one.
        value_gaps: [B], the same difference in transformed value. It is compressed, since only its sign must be right.
        has_rival: [B], False where no other option is allowed.
    """
    errors = logit_gaps - tf.stop_gradient(tf.asinh(value_gaps))
    return tf.reduce_mean(tf.where(has_rival, tf.square(errors), 0.0))


def cloning_loss(
    actions: tf.Tensor, log_probabilities: tf.Tensor, targets: tf.Tensor, is_continuous: tf.Tensor
) -> tf.Tensor:
    """Behaviour cloning, from [B, C] to [B]: the squared error of continuous columns, and choices' cross-entropy.

    `log_probabilities` are zero in the continuous columns, and `is_continuous` is [C].
    """
    squared_errors = tf.reduce_mean(tf.square(actions - targets) * is_continuous, -1)
    return squared_errors - tf.reduce_sum(targets * log_probabilities, -1)
