"""Optimisers and moving averages, for use inside a compiled update."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

_BETA_1, _BETA_2 = 0.9, 0.999
_SOAP_BETA_2, _SOAP_EPSILON = 0.99, 1e-9
_MOST_TURNED_INPUTS = 256  # turning costs the square of this
_STEPS_PER_SAMPLE, _STEPS_PER_TURN, _MEMORY = 32, 384, 0.95


class Adam:
    """TensorFlow's fused kernel. Keras's own optimiser takes seconds longer to trace."""

    def __init__(
        self, weights: Sequence[tf.Variable], epsilon: float = 1e-8, decay: float = 0.0, max_norm: float | None = None
    ) -> None:
        """Each step shrinks kernels by `decay` times the rate, as AdamW does (Loshchilov and Hutter 2019).

        Gradients are first clipped to the global norm `max_norm`, if that is given.
        """
        self.weights = list(weights)
        self._epsilon = epsilon
        self._decay = decay
        self._max_norm = max_norm
        self.means = [_zeros(weight.shape) for weight in weights]
        self.squares = [_zeros(weight.shape) for weight in weights]
        self._steps = tf.Variable(0.0)
        self.variables = [*self.means, *self.squares, self._steps]

    def apply(self, gradients: Sequence[tf.Tensor], rate: tf.Tensor) -> None:
        """One step, down these gradients of `weights`."""
        if self._max_norm is not None:
            gradients, _ = tf.clip_by_global_norm(gradients, self._max_norm)
        self._step(gradients, rate, self._steps.assign_add(1.0))

    def moments_of(self, weights: Sequence[tf.Variable]) -> list[tf.Variable]:
        """The running means and mean squares of these weights' gradients."""
        indices = [index for index, own in enumerate(self.weights) if any(own is weight for weight in weights)]
        return [moments[index] for moments in (self.means, self.squares) for index in indices]

    def _step(self, gradients: Sequence[tf.Tensor], rate: tf.Tensor, steps: tf.Tensor) -> None:
        powers = {"beta1_power": _BETA_1**steps, "beta2_power": _BETA_2**steps}
        fixed = {"beta1": _BETA_1, "beta2": _BETA_2, "epsilon": self._epsilon}
        for weight, mean, square, gradient in zip(self.weights, self.means, self.squares, gradients, strict=True):
            if self._decay and weight.shape.rank > 1:
                weight.assign(weight * (1 - rate * self._decay))
            tf.raw_ops.ResourceApplyAdam(
                var=weight.handle, m=mean.handle, v=square.handle, grad=gradient, lr=rate, **powers, **fixed
            )

    def maintain(self) -> None:
        """Work for between compiled calls."""


class Soap(Adam):
    """Adam along the principal axes of each kernel's gradients, on the side of its inputs (Vyas et al. 2024).

    Inputs that move together, such as a set-point and the value that tracks it, leave Adam almost blind to their
    difference. Along these axes that difference has a step size of its own.
    """

    def __init__(self, weights: Sequence[tf.Variable], decay: float = 0.0, max_norm: float | None = None) -> None:
        super().__init__(weights, decay=decay, max_norm=max_norm)
        sizes = {index: weight.shape[0] for index, weight in enumerate(weights) if weight.shape.rank == 2}
        sizes = {index: size for index, size in sizes.items() if size <= _MOST_TURNED_INPUTS}
        self._axes = {index: tf.Variable(np.eye(size, dtype=np.float32)) for index, size in sizes.items()}
        self._covariances = {index: _zeros((size, size)) for index, size in sizes.items()}
        self._latest = {index: _zeros(weights[index].shape) for index in sizes}  # gradients
        self._marks = _zeros((2,))  # the steps at the last sample and the last turn
        for group in (self._axes, self._covariances, self._latest):
            self.variables += group.values()
        self.variables.append(self._marks)

    def _step(self, gradients: Sequence[tf.Tensor], rate: tf.Tensor, steps: tf.Tensor) -> None:
        size = rate * tf.sqrt(1 - _SOAP_BETA_2**steps) / (1 - _BETA_1**steps)
        for index, (weight, mean, square) in enumerate(zip(self.weights, self.means, self.squares, strict=True)):
            gradient, axes = gradients[index], self._axes.get(index)
            if axes is not None:
                self._latest[index].assign(gradient)
                gradient = tf.matmul(axes, gradient, transpose_a=True)
            direction = mean.assign(_BETA_1 * mean + (1 - _BETA_1) * gradient)
            spread = square.assign(_SOAP_BETA_2 * square + (1 - _SOAP_BETA_2) * tf.square(gradient))
            step = size * direction * tf.math.rsqrt(spread + _SOAP_EPSILON**2)
            kept = 1 - rate * self._decay if weight.shape.rank > 1 else 1.0
            weight.assign(weight * kept - (step if axes is None else tf.matmul(axes, step)))

    def maintain(self) -> None:
        steps, (sampled, turned) = float(self._steps.numpy()), self._marks.numpy()
        if steps - sampled < min(_STEPS_PER_SAMPLE, max(1, steps / 4)):
            return
        turning = steps - turned >= min(_STEPS_PER_TURN, steps / 4)
        self._marks.assign([steps, steps if turning else turned])
        for index, covariance in self._covariances.items():
            gradient = self._latest[index].numpy()
            gradient /= max(np.abs(gradient).max(), 1e-30)  # in two steps, since tiny squares vanish
            gradient /= max(np.linalg.norm(gradient), 1)
            covariance.assign(updated := _MEMORY * covariance.numpy() + gradient @ gradient.T)
            if turning and np.isfinite(updated).all():
                self._turn(index, np.linalg.eigh(updated.astype(np.float64))[1].astype(np.float32))

    def _turn(self, index: int, axes: np.ndarray) -> None:
        change = axes.T @ self._axes[index].numpy()
        self.means[index].assign(change @ self.means[index].numpy())
        self.squares[index].assign(np.square(change) @ self.squares[index].numpy())
        self._axes[index].assign(axes)


def _zeros(shape: Sequence[int]) -> tf.Variable:
    return tf.Variable(np.zeros(shape, np.float32))


def move_towards(followers: Sequence[tf.Variable], leaders: Sequence[tf.Variable], share: float) -> None:
    for follower, leader in zip(followers, leaders, strict=True):
        follower.assign(leader if share == 1 else follower + share * (leader - follower))
