"""One class for each kind of action, with the same methods. A head works on its columns of a batch.

`outputs` are a network's last layer, `actions` are in half ranges (-1 to 1) or one-hot, `numbers` are in the
simulator's units, and `allowed` is the mask.
"""

import itertools

import numpy as np

from d4pg.policy.spaces import Box, Discrete

MASKED_LOGIT = np.float32(-1e9)
_LOWEST, _HIGHEST = np.array(-1, np.float32), np.array(1, np.float32)  # NumPy is slower with Python's numbers


class Continuous:
    """A Box. Networks see each number as -1 to 1."""

    def __init__(self, space: Box, trained_for: Box) -> None:
        """A policy trained for other bounds asks for the same physical action, and saturates at these."""
        self.space, self.numbers = space, space.width
        self.low, self.high = np.array(space.low, np.float64), np.array(space.high, np.float64)
        low, high = np.array(trained_for.low, np.float64), np.array(trained_for.high, np.float64)
        self.middle, self.half_range = (high + low) / 2, (high - low) / 2
        self.is_whole = np.dtype(space.dtype).kind != "f"

    def bounds(self) -> np.ndarray:
        """[2, columns]: the lowest and the highest action that the simulator takes."""
        return self.from_numbers(np.array([self.low, self.high]))

    def greedy(self, outputs: np.ndarray, squashed: bool) -> np.ndarray:
        """The action without noise. A deterministic actor's outputs are `squashed` by tanh; a Gaussian's, clipped."""
        return np.tanh(outputs) if squashed else np.clip(outputs, -1, 1)

    def sample(self, outputs: np.ndarray, log_std: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return outputs + np.exp(log_std) * rng.standard_normal(outputs.shape, np.float32)

    def random(self, allowed: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return rng.uniform(-1, 1, allowed.shape).astype(np.float32)

    def perturb(self, actions: np.ndarray, noise: np.ndarray, scales: np.ndarray, allowed: np.ndarray) -> np.ndarray:
        """Adds exploration noise. `noise` is standard normal, and `scales` has a row for each action."""
        return np.minimum(np.maximum(actions + scales * noise, _LOWEST), _HIGHEST)

    def to_numbers(self, actions: np.ndarray) -> np.ndarray:
        """Scales to the simulator's units. Exports trace this, so it may use only what `graph.Symbol` supports."""
        values = np.minimum(np.maximum(self.middle + self.half_range * actions, self.low), self.high)
        return np.rint(values) if self.is_whole else values

    def from_numbers(self, numbers: np.ndarray) -> np.ndarray:
        return ((numbers - self.middle) / np.where(self.half_range > 0, self.half_range, 1)).astype(np.float32)

    def contains(self, numbers: np.ndarray) -> np.ndarray:
        slack = 1e-6 * np.maximum(np.abs(self.low), np.abs(self.high))  # float32's bound, written as a decimal
        return (self.low - slack <= numbers) & (numbers <= self.high + slack)

    def changes(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """How far each number moved, in half ranges."""
        return np.abs(after - before)


class Choices:
    """A Discrete, MultiDiscrete or MultiBinary. Networks see each choice one-hot, and give a logit for each option."""

    def __init__(self, space: Discrete, trained_for: Discrete) -> None:
        self.space, self.numbers = space, len(space.counts)
        self._counts, self._starts = np.array(space.counts), np.array(space.starts)
        self._firsts = np.cumsum(self._counts) - self._counts
        self.groups = [slice(*ends) for ends in itertools.pairwise([*self._firsts.tolist(), space.width])]

    def bounds(self) -> np.ndarray:
        return np.array([[0] * self.space.width, [1] * self.space.width], np.float32)

    def greedy(self, outputs: np.ndarray, squashed: bool = False) -> np.ndarray:
        """The option with the largest output in each choice."""
        return self._one_hot(self._indices(outputs))

    def sample(self, outputs: np.ndarray, log_std: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draws from the softmax of the outputs, by the Gumbel-max trick."""
        return self.greedy(outputs + rng.gumbel(size=outputs.shape))

    def random(self, allowed: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if allowed.all():
            return self._one_hot(rng.integers(self._counts, size=(len(allowed), self.numbers)))
        return self.greedy(np.where(allowed, rng.random(allowed.shape), -1))

    def perturb(self, actions: np.ndarray, noise: np.ndarray, scales: np.ndarray, allowed: np.ndarray) -> np.ndarray:
        """Makes each choice at random, with about its row's scale as the chance."""
        # The mean of normal numbers is independent of which of them is largest, so one draw settles both
        # whether to explore and the option. The logistic function of 1.7 x is close to the normal distribution's CDF.
        draws = np.add.reduceat(noise, self._firsts, -1) / np.sqrt(self._counts)
        at_random = (1 / (1 + np.exp(-1.7 * draws)) < scales).repeat(self._counts, -1)
        return np.where(at_random, self.greedy(np.where(allowed, noise, MASKED_LOGIT)), actions)

    def to_numbers(self, actions: np.ndarray) -> np.ndarray:
        return self._indices(actions) + self._starts

    def from_numbers(self, numbers: np.ndarray) -> np.ndarray:
        return self._one_hot(np.clip(numbers - self._starts, 0, self._counts - 1).astype(np.intp))

    def contains(self, numbers: np.ndarray) -> np.ndarray:
        return (numbers == np.rint(numbers)) & (self._starts <= numbers) & (numbers < self._starts + self._counts)

    def changes(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """1 for each choice that changed."""
        return (self._indices(before) != self._indices(after)).astype(np.float32)

    def _indices(self, scores: np.ndarray) -> np.ndarray:
        if len(self.groups) == 1:
            return scores.argmax(-1)[:, None]
        return np.stack([scores[:, group].argmax(-1) for group in self.groups], -1)

    def _one_hot(self, indices: np.ndarray) -> np.ndarray:
        actions = np.zeros((len(indices), self.space.width), np.float32)
        actions[np.arange(len(indices))[:, None], indices + self._firsts] = 1
        return actions


Head = Continuous | Choices
HEADS: dict[type, type] = {Box: Continuous, Discrete: Choices}
