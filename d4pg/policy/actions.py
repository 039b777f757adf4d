"""Between a network's actions and the simulator's: a head for each kind of action, the whole space, and its masks.

An action has three forms: a row of float32 for networks (in half ranges, -1 to 1, or one-hot), a row of `numbers` in
the simulator's units, and the value that `step` takes. `outputs` are a network's last layer, and `allowed` is the mask.
Exports trace `greedy`, `to_numbers`, `from_numbers` and `saturate`, so those may use only what `graph.Symbol` supports.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from d4pg.errors import Refusal
from d4pg.policy.parts import Absolute, ActionMap, Incremental, Residual, clip
from d4pg.policy.preprocessing import Preprocessing
from d4pg.policy.spaces import Box, Composite, Discrete, Space, assemble, leaves, part_at, refuse_too_many_actions
from d4pg.policy.tracking import FineIncremental

MASKED_LOGIT = np.float32(-1e9)
_SATURATED = 0.99
_MASK_KEYS = ("action_mask", "action_masks")


def side_by_side(widths: Iterable[int], start: int = 0) -> list[slice]:
    """The columns of parts of these widths."""
    return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(widths, initial=start))]


class Continuous:
    """A Box. Networks see each number as -1 to 1."""

    def __init__(self, space: Box, trained_for: Box) -> None:
        """A policy trained for other bounds asks for the same physical action, and saturates at these."""
        self.space = space
        self.numbers = space.width
        self.low = np.array(space.low, np.float64)
        self.high = np.array(space.high, np.float64)
        self.middle = np.add(trained_for.high, trained_for.low) / 2
        self.half_range = np.subtract(trained_for.high, trained_for.low) / 2
        self.is_whole = np.dtype(space.dtype).kind != "f"

    def bounds(self) -> np.ndarray:
        """[2, columns]: the lowest and the highest action that the simulator takes."""
        return self.from_numbers(np.array([self.low, self.high]))

    def greedy(self, outputs: np.ndarray, squashed: bool) -> np.ndarray:
        """The action without noise. A deterministic actor's outputs are `squashed` by tanh; a Gaussian's, clipped."""
        return np.tanh(outputs) if squashed else clip(outputs)

    def sample(self, outputs: np.ndarray, log_std: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return outputs + np.exp(log_std) * rng.standard_normal(outputs.shape, np.float32)

    def random(self, allowed: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return rng.uniform(-1, 1, allowed.shape).astype(np.float32)

    def perturb(self, actions: np.ndarray, noise: np.ndarray, scales: np.ndarray, allowed: np.ndarray) -> np.ndarray:
        """Adds exploration noise. `noise` is standard normal, and `scales` has a row for each action."""
        return clip(actions + scales * noise)

    def to_numbers(self, actions: np.ndarray) -> np.ndarray:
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

    is_whole = True

    def __init__(self, space: Discrete, trained_for: Discrete) -> None:
        self.space = space
        self.numbers = len(space.counts)
        self._counts = np.array(space.counts)
        self._starts = np.array(space.starts)
        self._options = np.concatenate([np.arange(count) for count in space.counts])  # each one's index in its choice
        self._firsts = np.cumsum(self._counts) - self._counts
        self.groups = side_by_side(space.counts)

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
        return self._one_hot(np.clip(np.rint(numbers) - self._starts, 0, self._counts - 1))

    def contains(self, numbers: np.ndarray) -> np.ndarray:
        return (numbers == np.rint(numbers)) & (self._starts <= numbers) & (numbers < self._starts + self._counts)

    def changes(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """1 for each choice that changed."""
        return (self._indices(before) != self._indices(after)).astype(np.float32)

    def _indices(self, scores: np.ndarray) -> np.ndarray:
        if len(self.groups) == 1:
            return scores.argmax(-1, keepdims=True)
        return np.concatenate([scores[..., group].argmax(-1, keepdims=True) for group in self.groups], -1)

    def _one_hot(self, indices: np.ndarray) -> np.ndarray:
        chosen = indices if self.numbers == 1 else indices.repeat(self._counts, -1)
        return np.equal(chosen, self._options).astype(np.float32)


Head = Continuous | Choices
_HEADS: dict[type, type] = {Box: Continuous, Discrete: Choices}


class Actions:
    """An action space as columns of a batch, and the action map that the settings ask for.

    Args:
        space: The simulator's.
        preprocessing: Chooses the action map.
        trained_for: The space of training, where its bounds are not those of `space`.

    Attributes:
        size: The columns of a network's action: one for each continuous number, and one for each option of a choice.
        numbers: The numbers of the simulator's action: one for each continuous number, and one for each choice.
        heads: For each leaf of the space, its columns and its head.
        choices: The columns of each single choice.
        map: From a network's action to the plant's.
    """

    def __init__(self, space: Space, preprocessing: Preprocessing, trained_for: Space | None = None) -> None:
        self.space = space
        self.residual = preprocessing.residual
        self.places = [place for place, _ in leaves(space)]
        self.size = sum(leaf.width for _, leaf in leaves(space))
        refuse_too_many_actions(self.size)
        pairs = zip(leaves(space), leaves(trained_for or space), strict=True)
        heads: list[Head] = [_HEADS[type(leaf)](leaf, trained) for (_, leaf), (_, trained) in pairs]
        self.heads = list(zip(side_by_side(head.space.width for head in heads), heads, strict=True))
        self._heads_of_numbers = list(zip(side_by_side(head.numbers for head in heads), heads, strict=True))
        self.numbers = sum(head.numbers for head in heads)
        self.is_continuous = np.concatenate([[type(head) is Continuous] * head.space.width for head in heads])
        self.choices = [
            slice(columns.start + group.start, columns.start + group.stop)
            for columns, head in self.heads
            if isinstance(head, Choices)
            for group in head.groups
        ]
        self.is_one_choice = isinstance(space, Discrete) and not space.shape
        self._lowest, self._highest = np.concatenate([head.bounds() for head in heads], -1)
        self.map = self._choose_map(preprocessing)

    def _choose_map(self, preprocessing: Preprocessing) -> ActionMap:
        limits = preprocessing.max_action_change
        if any(head.is_whole for _, head in self.heads):
            if limits is None and self.residual is None:
                return Absolute()
            name = "RESIDUAL" if limits is None else "MAX_ACTION_CHANGE"
            raise Refusal(f"{name} needs actions that are all floats, and these are {self.space}. Remove it.")
        rate_limit = None if limits is None else self._rate_limit(limits)
        if self.residual is not None:
            return Residual(self.residual, rate_limit)
        if preprocessing.tracking:
            return FineIncremental(self.size, rate_limit)
        return Absolute() if rate_limit is None else Incremental(rate_limit)

    def by_head(self, function: Callable[..., np.ndarray], *batches: np.ndarray) -> np.ndarray:
        """Joins `function(head, *its columns of each batch)` over the heads."""
        if len(self.heads) == 1:
            return function(self.heads[0][1], *batches)
        parts = [function(head, *(batch[..., columns] for batch in batches)) for columns, head in self.heads]
        return np.concatenate(parts, -1)

    def allowed(self, observations: np.ndarray) -> np.ndarray:
        """[batch, size]: False for each option that an observation's mask forbids."""
        return observations["mask"] if self.choices else np.ones((len(observations), self.size), bool)

    def random(self, observations: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A network's action for each observation, uniform over those that are allowed."""
        return self.by_head(lambda head, allowed: head.random(allowed, rng), self.allowed(observations))

    def best_allowed(self, scores: np.ndarray, allowed: np.ndarray) -> np.ndarray:
        """Each choice's allowed option with the highest score, one-hot. A continuous action is its clipped score."""
        return self.by_head(lambda head, part: head.greedy(part, False), np.where(allowed, scores, -np.inf))

    def applied(self, actions: np.ndarray, observations: np.ndarray) -> np.ndarray:
        """What the plant gets for a network's actions on these observations, in half ranges or one-hot."""
        return self.map(actions, observations)

    def asking_for(self, applied: np.ndarray, observations: np.ndarray) -> np.ndarray:
        """The network's actions that give the plant `applied`, or come nearest to it."""
        return self.map.inverse(applied, observations)

    def saturate(self, applied: np.ndarray) -> np.ndarray:
        """Clips to the simulator's bounds, in half ranges."""
        return np.minimum(np.maximum(applied, self._lowest), self._highest)

    def to_numbers(self, applied: np.ndarray) -> np.ndarray:
        """From [batch, size] in half ranges or one-hot to [batch, numbers] in the simulator's units, within bounds."""
        return self.by_head(lambda head, part: head.to_numbers(part), applied)

    def from_numbers(self, numbers: np.ndarray) -> np.ndarray:
        """The reverse of `to_numbers`. A continuous number past its bound is not clipped."""
        return np.concatenate([head.from_numbers(part) for head, part in self._split(numbers)], -1)

    def contains(self, numbers: np.ndarray) -> np.ndarray:
        """Whether the space allows each of [batch, numbers]."""
        return np.concatenate([head.contains(part) for head, part in self._split(numbers)], -1)

    def position_in(self, info: object) -> np.ndarray:
        """Where a reset's `info["action"]` says that the actuators stand: [numbers], all NaN if it does not say."""
        given = info.get("action") if isinstance(info, dict) else None
        return np.full(self.numbers, np.nan) if given is None else self.finite_numbers_in(given, 'info["action"] is')

    def position_from(self, numbers: np.ndarray) -> np.ndarray:
        """As `from_numbers`, within bounds. A row with a NaN stands for an unknown position, and gives zeros."""
        is_known = np.isfinite(numbers).all(-1, keepdims=True)
        return self.saturate(self.from_numbers(np.where(is_known, numbers, 0))) * is_known

    def numbers_to_leaves(self, numbers: np.ndarray) -> list[np.ndarray]:
        """[batch, numbers] as a vector of simulators takes them: an array for each leaf of the space."""
        return [_as_leaf(part, head) for head, part in self._split(numbers)]

    def to_simulator(self, applied: np.ndarray) -> Sequence[Any]:
        """Each row of [batch, size], in half ranges or one-hot, as the value that a lone simulator's `step` takes."""
        return self.numbers_to_simulator(self.to_numbers(applied))

    def numbers_to_simulator(self, numbers: np.ndarray) -> Sequence[Any]:
        """The same, from [batch, numbers] in the simulator's units."""
        if not isinstance(self.space, Composite):
            return _rows(numbers, self.heads[0][1])
        parts = [_rows(part, head) for head, part in self._split(numbers)]
        return [assemble(self.space, iter(values)) for values in zip(*parts, strict=True)]

    def numbers_in(self, action: object) -> np.ndarray:
        """Flattens one of the simulator's actions. Raises LookupError, TypeError or ValueError for another form."""
        parts = zip(self.places, self.heads, strict=True)
        return np.concatenate(
            [np.asarray(part_at(action, place), np.float64).reshape(head.numbers) for place, (_, head) in parts]
        )

    def finite_numbers_in(self, action: object, subject: str) -> np.ndarray:
        """As `numbers_in`, but refuses another form or a non-finite number, in a sentence that `subject` begins."""
        try:
            numbers = self.numbers_in(action)
        except (LookupError, TypeError, ValueError):
            numbers = np.array([np.nan])
        if not np.isfinite(numbers).all():
            raise Refusal(f"{subject} {action!r:.80}. Make it an action of {self.space}.")
        return numbers

    def travel_and_saturation(self, applied: np.ndarray) -> tuple[float | None, float | None]:
        """An episode's mean change of action in half ranges, and its share of continuous actions at a bound."""
        applied = np.clip(applied, -1, 1)
        changes = self.by_head(lambda head, part: head.changes(part[:-1], part[1:]), applied)
        at_bound = np.abs(applied[:, self.is_continuous]) >= _SATURATED
        return float(changes.mean()) if changes.size else None, float(at_bound.mean()) if at_bound.size else None

    def allows_any(self, mask: np.ndarray) -> np.ndarray:
        """Whether each mask leaves an option open in every choice."""
        return np.logical_and.reduce([mask[..., group].any(-1) for group in self.choices])

    def forbids(self, mask: np.ndarray, applied: np.ndarray) -> np.ndarray:
        """[batch, 1]: how many choices of `applied` the mask forbids. A held action ends when there is one."""
        return (applied * (1.0 - mask)) @ np.ones((self.size, 1), np.float32)

    def _split(self, numbers: np.ndarray) -> list[tuple[Head, np.ndarray]]:
        return [(head, numbers[..., columns]) for columns, head in self._heads_of_numbers]

    def _rate_limit(self, limits: tuple[float, ...]) -> np.ndarray:
        """MAX_ACTION_CHANGE in half ranges, less a few units of float32's rounding so that it is never broken."""
        if len(limits) not in (1, self.size):
            raise Refusal(f"MAX_ACTION_CHANGE has {len(limits)} numbers. Give one, or one for each of {self.size}.")
        heads = [head for _, head in self.heads if isinstance(head, Continuous)]
        half_range = np.concatenate([head.half_range for head in heads])
        largest = np.concatenate([np.abs(head.middle) + head.half_range for head in heads])
        usable = np.array(limits) - 8 * np.spacing(largest.astype(np.float32))
        if (usable <= 0).any():
            raise Refusal(f"MAX_ACTION_CHANGE is below float32's resolution for {self.space}. Raise it.")
        return np.minimum(usable / np.where(half_range > 0, half_range, np.inf), 2).astype(np.float32)


def _as_leaf(numbers: np.ndarray, head: Head) -> np.ndarray:
    return numbers.astype(head.space.dtype).reshape((-1, *head.space.shape))


def _rows(numbers: np.ndarray, head: Head) -> Any:
    """A value of the head's space for each row. That of a Box is an array even if it has no axes."""
    batch = _as_leaf(numbers, head)
    return batch if head.space.shape or isinstance(head, Choices) else [np.array(row) for row in batch]


def mask_in(*holders: object) -> object:
    """The mask in the first of these infos or Dict observations that has one, or None.

    It knows where Gymnasium, SB3-contrib, PettingZoo, RLlib and Tianshou keep it.
    """
    for holder in holders:
        if isinstance(holder, Mapping):
            for key in (*_MASK_KEYS, "mask") if "obs" in holder else _MASK_KEYS:  # Tianshou's is beside "obs"
                if holder.get(key) is not None:
                    return holder[key]
    return None


def read_mask(actions: Actions, given: object) -> np.ndarray:
    """Returns [actions.size] flags: True for each allowed option, and for each continuous action.

    `given` has a flag for each option of each choice, flat or nested as the space is. As in Gymnasium's
    `Space.sample`, None allows all of a part, and a MultiBinary may have one number for each bit: 0, 1, or 2 for both.
    """
    mask = np.ones(actions.size, bool)
    try:
        mask[~actions.is_continuous] = _flags(actions.space, given)
    except (LookupError, TypeError, ValueError):
        raise Refusal(
            f"The action mask does not fit {actions.space}. Give one True or False for each of its "
            f"{(~actions.is_continuous).sum()} options."
        ) from None
    return mask


def read_masks(actions: Actions, given: Any, count: int) -> np.ndarray:
    """Returns [count, actions.size] flags, from an array or a list with a mask for each of a vector's environments."""
    options = int((~actions.is_continuous).sum())
    is_table = isinstance(given, np.ndarray) and given.dtype != object and given.size == count * options
    if is_table and _are_flags(given):  # which is read much more quickly as a whole
        masks = np.ones((count, actions.size), bool)
        masks[:, ~actions.is_continuous] = given.reshape(count, options)
        return masks
    return np.array([read_mask(actions, given[row]) for row in range(count)])


def allows_nothing(step: int) -> Refusal:
    return Refusal(
        f"The action mask allows nothing at step {step} of an episode. Allow one action, or end the episode there."
    )


def _are_flags(numbers: np.ndarray) -> bool:
    """Whether a mask holds flags, and not option indices or logits to add, in both of which 0 means allowed."""
    return bool(numbers.min() >= 0 and numbers.max() <= 1)


def _flags(space: Space, given: Any) -> np.ndarray:
    """One for each option of each choice in the space."""
    options = sum(leaf.width for _, leaf in leaves(space) if isinstance(leaf, Discrete))
    if given is None or not options:
        return np.ones(options, bool)
    if isinstance(space, Composite) and isinstance(given, Mapping):
        return np.concatenate([_flags(part, None if _is_continuous(part) else given[key]) for key, part in space.parts])
    is_nested = isinstance(given, list | tuple) and any(part is None or np.iterable(part) for part in given)
    if is_nested and len(given) == len(parts := _parts(space)):
        return np.concatenate([_flags(part, mask) for part, mask in zip(parts, given, strict=True)])
    numbers = _flatten(given)
    if _is_binary(space) and 2 * len(numbers) == options:
        return np.stack([numbers != 1, numbers != 0], -1).ravel()
    if not _are_flags(numbers):
        raise ValueError("it holds other numbers than flags")
    return numbers.reshape(options) != 0


def _parts(space: Space) -> list[Space]:
    """The subspaces for which a nested mask has one item each."""
    if isinstance(space, Composite):
        return [part for _, part in space.parts]
    if isinstance(space, Discrete) and len(space.shape) == 1:
        return [Discrete((count,), (0,)) for count in space.counts]
    return []


def _flatten(given: Any) -> np.ndarray:
    if isinstance(given, list | tuple) and any(part is None or np.iterable(part) for part in given):
        return np.concatenate([_flatten(part) for part in given if part is not None])
    return np.asarray(given, np.float32).ravel()


def _is_continuous(space: Space) -> bool:
    return all(isinstance(leaf, Box) for _, leaf in leaves(space))


def _is_binary(space: Space) -> bool:
    return isinstance(space, Discrete) and bool(space.shape) and space.dtype == "int8" and set(space.counts) == {2}
