"""What a Loop asks of a plant's model, whether that is linear, nonlinear or an FMU."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from d4pg.errors import Refusal

_MOST_NAMES_SHOWN = 30


@dataclass(frozen=True)
class Ports:
    """The signals of a model that a Loop uses, in the order of every array that passes between them."""

    inputs: tuple[str, ...]  # the actuators, and then the other inputs that are disturbed
    outputs: tuple[str, ...]  # those with a set-point, and then those that are only measured or limited
    middle: np.ndarray  # (actuators,) of each one's range
    half_range: np.ndarray  # (actuators,)
    spans: np.ndarray  # (set-points,) the width of each one's range
    period: float  # seconds
    duration: float  # seconds of an episode

    def inputs_for(self, action: np.ndarray, loads: np.ndarray) -> np.ndarray:
        """The model's inputs, from the action (actuators,) and the disturbance of each input (inputs,)."""
        inputs = loads.copy()
        inputs[: len(action)] += action
        return inputs


class Rest(NamedTuple):
    """An equilibrium of the plant."""

    action: np.ndarray  # (actuators,) where they stand, in the plant's units
    state: np.ndarray  # whatever the model needs to get there again


class Model:
    """A plant that is stepped with its inputs held. Dead times are the Loop's matter."""

    # How many different starts episodes may have, where each is dear to find. None: any number.
    most_starts: int | None = None
    parameter_names: tuple[str, ...] = ()
    unreachable_remedy = "Narrow set_points, or widen actuators."

    def find_rest(self, set_points: np.ndarray, loads: np.ndarray) -> Rest | None:
        """Where the outputs stay on `set_points` under `loads` (inputs,). None if the actuators cannot hold them."""
        raise NotImplementedError

    def start(self, rest: Rest, loads: np.ndarray) -> None:
        """Puts the plant at a rest that `find_rest` gave for these loads."""
        raise NotImplementedError

    def prepare(self, intervals: Collection[float]) -> None:
        """Is told the seconds by which it will be advanced, and refuses those that it cannot take."""

    def advance(self, seconds: float, inputs: np.ndarray) -> None:
        raise NotImplementedError

    def read(self, inputs: np.ndarray) -> np.ndarray:
        """The outputs (outputs,) at this instant, with `inputs` still held."""
        raise NotImplementedError

    def close(self) -> None:
        """Frees what the model holds outside Python."""


def refuse_unknown(names: Iterable[object], known: Collection[str], kind: str) -> None:
    """`kind` is what the names should be, such as "input"."""
    for name in names:
        if name not in known:
            shown = ", ".join(list(known)[:_MOST_NAMES_SHOWN]) + (", ..." if len(known) > _MOST_NAMES_SHOWN else "")
            remedy = f"Its {kind}s are {shown}." if known else f"It has no {kind}s."
            raise Refusal(f"The model has no {kind} {name!r}. {remedy}")


def whole_samples(seconds: float, sample_time: float) -> int:
    """How many steps a discrete-time model takes in `seconds`."""
    count = round(seconds / sample_time)
    if count < 1 or abs(count * sample_time - seconds) > 1e-6 * seconds:
        raise Refusal(
            f"The model is discrete, with a sample time of {sample_time:g} s. "
            "Make the period and each dead time whole multiples of that."
        )
    return count
