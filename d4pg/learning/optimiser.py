"""Adam and moving averages, for use inside a compiled update."""

from collections.abc import Sequence

import tensorflow as tf

_BETA_1, _BETA_2 = 0.9, 0.999


class Adam:
    """TensorFlow's fused kernel. Keras's own optimiser takes seconds longer to trace."""

    def __init__(self, weights: Sequence[tf.Variable], epsilon: float = 1e-8, decay: float = 0.0) -> None:
        """Each step shrinks kernels by `decay` times the rate, as AdamW does (Loshchilov and Hutter 2019)."""
        self.weights, self._epsilon, self._decay = list(weights), epsilon, decay
        self.means = [tf.Variable(tf.zeros_like(weight)) for weight in weights]
        self.squares = [tf.Variable(tf.zeros_like(weight)) for weight in weights]
        self._steps = tf.Variable(0.0)
        self.variables = [*self.means, *self.squares, self._steps]

    def apply(self, gradients: Sequence[tf.Tensor], rate: tf.Tensor) -> None:
        steps = self._steps.assign_add(1.0)
        powers = {"beta1_power": _BETA_1**steps, "beta2_power": _BETA_2**steps}
        fixed = {"beta1": _BETA_1, "beta2": _BETA_2, "epsilon": self._epsilon}
        for weight, mean, square, gradient in zip(self.weights, self.means, self.squares, gradients, strict=True):
            if self._decay and weight.shape.rank > 1:
                weight.assign(weight * (1 - rate * self._decay))
            tf.raw_ops.ResourceApplyAdam(
                var=weight.handle, m=mean.handle, v=square.handle, grad=gradient, lr=rate, **powers, **fixed
            )


def move_towards(followers: Sequence[tf.Variable], leaders: Sequence[tf.Variable], share: float) -> None:
    for follower, leader in zip(followers, leaders, strict=True):
        follower.assign(leader if share == 1 else follower + share * (leader - follower))
