"""The maths of a distributional critic. B is the batch and A the atoms; returns are less the support's centre."""

import tensorflow as tf


class DistributionalCritic:
    def __init__(self, grid: tf.Tensor, count: int, focused: bool, scatter: bool = True) -> None:
        """`grid` is a support's Grid without its centre. Without `scatter`, the projection is a dense product."""
        self._scale, self._first, self._step, self._gain = tf.unstack(grid)
        self._unwarp = tf.asinh if focused else tf.identity
        places = self._first + self._step * tf.range(float(count))
        self.atoms, self._scatter = self._scale * (tf.sinh(places) if focused else places), scatter

    def project(self, probabilities: tf.Tensor, rewards: tf.Tensor, discounts: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """The distribution of reward + discount * Z, moved back onto Z's atoms (Bellemare et al. 2017).

        Each mass is shared between its two neighbours linearly in value, which keeps the mean.
        Returns the target [B, A], and the shares of the mass that fell below and above the support.
        """
        batch, count = probabilities.shape
        landed = rewards[:, None] + discounts[:, None] * self.atoms
        places = (self._unwarp(landed / self._scale) - self._first) / self._step
        # The lower neighbour is never the last atom, so the two shares always sum to 1.
        lower = tf.cast(tf.clip_by_value(tf.floor(places), 0, count - 2), tf.int32)
        gaps = tf.gather(self.atoms[1:] - self.atoms[:-1], lower)
        upper_mass = probabilities * tf.clip_by_value((landed - tf.gather(self.atoms, lower)) / gaps, 0, 1)
        masses = tf.stack([probabilities - upper_mass, upper_mass], -1)
        if self._scatter:
            bins = lower + tf.range(batch)[:, None] * count
            sums = tf.reshape(tf.math.unsorted_segment_sum(masses, bins, batch * count), (batch, count, 2))
        else:
            sums = tf.matmul(tf.one_hot(lower, count), masses, transpose_a=True)
        target = tf.stop_gradient(sums[..., 0] + tf.pad(sums[:, :-1, 1], [[0, 0], [1, 0]]))
        beyond = (places < -0.01, places > count - 0.99)
        return target, *(tf.reduce_sum(tf.where(side, probabilities, 0.0)) / batch for side in beyond)

    def mean(self, probabilities: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(probabilities * self.atoms, -1)

    def worth(self, logits: tf.Tensor) -> tf.Tensor:
        """What the actor climbs, [B]. It is the mean return, on a scale that makes every state count about equally."""
        return self._gain * self._unwarp(self.mean(tf.nn.softmax(logits)) / self._scale)


def divergence(target: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """KL(target || softmax(logits)), [B, A] to [B]: the cross-entropy less what no critic could remove."""
    target = tf.stop_gradient(target)
    return tf.reduce_sum(target * (tf.math.log(target + 1e-12) - tf.nn.log_softmax(logits)), -1)
