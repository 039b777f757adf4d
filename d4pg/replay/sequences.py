"""What the agents of PPO, A3C and ACER make of a rollout: advantages, and sequences of a fixed length."""

from typing import Any, NamedTuple

import numpy as np

from d4pg.policy.network import Network, Normaliser
from d4pg.replay.transitions import ExtraShapes, Rollout, padded

# PPO, A3C and ACER bound a TD error at this many times the spread of returns. That is far beyond any real error, and
# keeps a simulator's glitch from overflowing a gradient, whose clipping then limits the harm.
LARGEST_TD_ERROR = 1000.0


def generalised_advantages(
    rollout: Rollout,
    values: np.ndarray,
    next_values: np.ndarray,
    discount: float,
    gae_lambda: float,
    largest_error: float = np.inf,
) -> np.ndarray:
    """Generalised advantage estimates (Schulman et al. 2016), [steps, environments].

    `values` and `next_values` have that shape too, and are those of each step's observation and of its successor. A
    time limit or the rollout's end bootstraps; a termination does not. TD errors are bounded at `largest_error`.
    """
    errors = rollout.rewards + discount * ~rollout.terminated * next_values - values
    advantages = np.clip(errors, -largest_error, largest_error) * rollout.valid
    decays = discount * gae_lambda * ~rollout.stops()
    for row in reversed(range(len(advantages) - 1)):
        advantages[row] += decays[row] * advantages[row + 1]
    return advantages


class AdvantageBatch(NamedTuple):
    """Steps to learn from on-policy. Every field is an array or a tensor that starts with [time, sequences]."""

    observations: Any  # records in an agent; a dict of fields in TensorFlow
    actions: Any  # [..., columns]
    outputs: Any  # [..., columns], the means and logits that the actions were drawn from
    memory: Any  # [..., size], the LSTM's state before the step
    first: Any  # the step began an episode
    valid: Any  # False for padding
    advantages: Any  # in the critic's unit
    returns: Any  # the critic's targets, in its unit


class Estimates(NamedTuple):
    steps: AdvantageBatch  # with a sequence for each environment
    normalisers: dict[str, Normaliser]  # that the agent acted with


class AdvantageAdder:
    """Adds advantages and value targets to a rollout. The random warm-up, which has no network, gives nothing."""

    def __init__(self, discount: float, gae_lambda: float) -> None:
        self._discount, self._gae_lambda = discount, gae_lambda

    def __call__(self, rollout: Rollout, network: Network | None) -> Estimates | None:
        if network is None:
            return None
        values, next_values = _values(rollout, network)
        unit = network.value_unit
        advantages = generalised_advantages(
            rollout, values, next_values, self._discount, self._gae_lambda, LARGEST_TD_ERROR * abs(unit)
        )
        steps = AdvantageBatch(
            observations=rollout.observations,
            actions=rollout.actions,
            outputs=rollout.outputs,
            memory=rollout.memory,
            first=rollout.first,
            valid=rollout.valid,
            advantages=(advantages / unit).astype(np.float32),
            returns=((advantages + values) / unit).astype(np.float32),
        )
        return Estimates(steps, network.normalisers)


def _values(rollout: Rollout, network: Network) -> tuple[np.ndarray, np.ndarray]:
    """The critic's value of each step's observation, and of its successor. Both are [steps, environments]."""
    flat = rollout.map(lambda array: array.reshape(rollout.valid.size, *array.shape[2:]))
    features, memory = network.features(flat.observations, flat.memory)
    values = network.value(features, flat.observations, flat.actions).reshape(rollout.valid.shape)
    # A successor is the next row's observation, except where an episode or the rollout ends.
    next_values, ends = np.roll(values, -1, 0), rollout.stops()
    ends[-1] = True
    rows = ends.ravel()
    successors = flat.next_observations[rows]
    next_values[ends] = network.value(network.features(successors, memory[rows])[0], successors, flat.actions[rows])
    return values, next_values


def cut(array: np.ndarray, length: int) -> np.ndarray:
    """[steps, environments, ...] to [sequences, length, ...], padded with zeros."""
    whole = padded(array, len(array) + -len(array) % length)
    return whole.swapaxes(0, 1).reshape(len(whole) // length * array.shape[1], length, *array.shape[2:])


def sequence_type(observation: np.dtype, action_size: int, length: int, extras: ExtraShapes) -> np.dtype:
    """One row of ACER's replay. A sequence may span episodes: `stops` says where."""
    fields = [
        *((name, observation, (length,)) for name in ("observations", "next_observations")),
        ("outputs", np.float32, (length, action_size)),  # the behaviour policy's logits
        ("actions", np.int32, (length,)),
        ("rewards", np.float32, (length,)),
        *((name, bool, (length,)) for name in ("terminated", "stops", "valid")),
        *((name, np.float32, (length, *shape)) for name, shape in extras.items()),
    ]
    return np.dtype(fields, align=True)


class SequenceAdder:
    """Cuts a rollout into rows of ACER's replay. The random warm-up, which has no network, gives nothing."""

    def __init__(self, length: int) -> None:
        self._length = length

    def __call__(self, rollout: Rollout, network: object) -> np.ndarray | None:
        if network is None:
            return None
        rollout = rollout.padded(len(rollout.valid) + -len(rollout.valid) % self._length)
        fields = {**vars(rollout), **rollout.extras, "stops": rollout.stops(), "actions": rollout.actions.argmax(-1)}
        row_type = sequence_type(
            rollout.observations.dtype, rollout.actions.shape[2], self._length, rollout.extra_shapes
        )
        rows = np.zeros(rollout.valid.size // self._length, row_type)
        for name in row_type.names or ():
            rows[name] = cut(fields[name], self._length)
        return rows
