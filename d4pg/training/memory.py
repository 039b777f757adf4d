"""Estimating a run's memory, so that sizes which do not fit together are refused before anything is made."""

import itertools

from d4pg.algorithms.algorithm import widths
from d4pg.algorithms.builtin import algorithm
from d4pg.config.settings import Settings
from d4pg.errors import Refusal
from d4pg.machine import address_space, available_memory
from d4pg.policy.task import Task
from d4pg.replay.buffer import Layout
from d4pg.training.resolve import applies

_DEFAULT_REPLAY = 1_000_000
_TENSORFLOW_BYTES, _TENSORFLOW_ADDRESSES = 0.6e9, 2.5e9
# The float32 numbers for each, counting targets, optimisers, gradients and copies for workers and checkpoints.
_PER_WEIGHT, _PER_ATOM, _PER_UNIT, _PER_PIXEL = 10, 48, 6, 40
_COPIES_OF_A_BATCH = 8  # three observations a row, as stored, as drawn and as TensorFlow holds them


def agents_that_fit(settings: Settings) -> int:
    """How many agent processes the memory holds beside the learner."""
    return int((available_memory() - _TENSORFLOW_BYTES) / algorithm(settings.ALGO).agent_bytes)


def refuse_too_many_agents(settings: Settings) -> None:
    if settings.LAUNCHER == "processes" and settings.agents > max(1, most := agents_that_fit(settings)):
        raise Refusal(
            f"NUM_AGENTS={settings.agents} needs {_gb(_agents_bytes(settings))}, and this machine has "
            f'{_gb(available_memory())} of memory. Lower it to {max(1, most // 2)} or less, or use LAUNCHER="ray".'
        )


def replay_size(settings: Settings, layout: Layout) -> int:
    """REPLAY_MEM_SIZE if it fits, else a refusal. By default, as many steps as fit in a quarter of the memory."""
    memory, given = _main_memory(), settings.REPLAY_MEM_SIZE
    if given is None:
        return max(settings.BATCH_SIZE, min(_DEFAULT_REPLAY, layout.steps_within(memory / 4)))
    if layout.bytes_for(given) > memory:
        raise Refusal(
            f"REPLAY_MEM_SIZE={given:,} needs {_gb(layout.bytes_for(given))}, and this machine has "
            f"{_gb(memory)} of memory. Lower it to {layout.steps_within(memory / 2):,} or less."
        )
    return given


def refuse_too_large(s: Settings, task: Task, layout: Layout | None) -> None:
    """Refuses if the networks, batches, replay and agents together exceed the memory, and names the large parts."""
    observer = task.observer
    features, pixels = observer.width(observer.vectors), observer.width(observer.cameras)
    layer_sizes = [(features, *widths(s, task, network)) for network in (s.ACTOR_NETWORK, s.CRITIC_NETWORK)]
    weights = sum(inputs * outputs for sizes in layer_sizes for inputs, outputs in itertools.pairwise(sizes))
    per_call, per_gradient = algorithm(s.ALGO).rows_per_call(s, task)
    atoms = s.NUM_ATOMS if applies("NUM_ATOMS", s.ALGO) else 0
    row = _PER_UNIT * sum(map(sum, layer_sizes)) + _PER_PIXEL * pixels + _PER_ATOM * atoms
    row += atoms**2  # the projection shares each mass out over all the atoms
    batches = 4 * per_gradient * row + _COPIES_OF_A_BATCH * per_call * observer.dtype.itemsize
    size = ", ".join(name for name in ("BATCH_SIZE", "NUM_ATOMS", "ROLLOUT_STEPS") if applies(name, s.ALGO))
    needs = {
        "the networks (their widths, FRAME_STACK)": 4 * _PER_WEIGHT * weights,
        f"the batches ({size}, FRAME_STACK)": batches,
        "the replay (REPLAY_MEM_SIZE)": layout.bytes_for(s.REPLAY_MEM_SIZE or 0) if layout else 0,
    }
    room, limit = address_space() - _TENSORFLOW_ADDRESSES, f"`ulimit -v` allows {_gb(address_space())}"
    if sum(needs.values()) > room:
        needs["TensorFlow"] = _TENSORFLOW_ADDRESSES
    else:
        needs["the agents (NUM_AGENTS)"] = _agents_bytes(s) if s.LAUNCHER == "processes" else 0
        room, limit = available_memory() - _TENSORFLOW_BYTES, f"this machine has {_gb(available_memory())} of memory"
    if sum(needs.values()) > room:
        largest = [f"{_gb(need)} for {name}" for name, need in needs.items() if need > sum(needs.values()) / 10]
        raise Refusal(
            f"This run needs about {', '.join(largest)}, and {limit}. Lower those settings, or raise the limit."
        )


def _main_memory() -> float:
    """The bytes that the main process can use for data."""
    return max(1e6, min(available_memory(), address_space() - _TENSORFLOW_ADDRESSES))


def _agents_bytes(settings: Settings) -> float:
    return settings.agents * algorithm(settings.ALGO).agent_bytes


def _gb(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"
