"""A plant: a model, whether linear, nonlinear or an FMU, stepped a period at a time behind its dead times."""

import itertools
import textwrap
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from d4pg.errors import Refusal

DeadTimes = Mapping[str | tuple[str, str], float]


@dataclass(frozen=True)
class Ports:
    """The signals of a model that a Loop uses, in the order of every array that passes between them."""

    inputs: tuple[str, ...]  # the actuators, and then the other inputs that are disturbed
    outputs: tuple[str, ...]  # those with a set-point, and then those that are only measured or limited
    middle: np.ndarray  # (actuators,) of each one's range
    half_range: np.ndarray  # (actuators,)
    load_ranges: np.ndarray  # (2, inputs) the lowest and the highest disturbance of each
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
    holds: bool  # False if the actuators cannot hold the set-points, and this is only as near as they come


class Model:
    """The equations of a plant, without its dead times. They are stepped with the inputs held."""

    sample_time = 0.0  # seconds, if the model is discrete
    least_dead_time: np.ndarray | float = 0.0  # seconds, of each path (outputs, inputs)
    starts: int | None = None  # how many different starts episodes have, where each is dear to find
    parameter_names: tuple[str, ...] = ()
    unreachable_remedy = "Narrow set_points, or widen actuators."

    def find_rest(self, set_points: np.ndarray, loads: np.ndarray) -> Rest:
        """Where the outputs stay on `set_points` under `loads` (inputs,)."""
        raise NotImplementedError

    def start(self, rest: Rest, loads: np.ndarray) -> None:
        """Puts the plant at a rest that `find_rest` gave for these loads."""
        raise NotImplementedError

    def prepare(self, seconds: float) -> None:
        """Is told each time by which it will be advanced, and refuses one that it cannot take."""
        if self.sample_time:
            samples = seconds / self.sample_time
            if round(samples) < 1 or abs(samples - round(samples)) > 1e-4 + 1e-6 * samples:
                raise Refusal(
                    f"The model takes fixed steps, with a sample time of {self.sample_time:g} s. "
                    "Make the period and each dead time whole multiples of that."
                )

    def advance(self, seconds: float, inputs: np.ndarray) -> None:
        raise NotImplementedError

    def read(self, inputs: np.ndarray) -> np.ndarray:
        """The outputs (outputs,) at this instant, under these inputs. They are NaN once the model has failed."""
        raise NotImplementedError

    def close(self) -> None:
        """Frees what the model holds outside Python."""


def refuse_unknown(names: Iterable[object], known: Collection[str], kind: str) -> None:
    """`kind` is what the names should be, such as "input"."""
    for name in names:
        if name not in known:
            remedy = f"Its {kind}s are {textwrap.shorten(', '.join(known), 600)}." if known else f"It has no {kind}s."
            raise Refusal(f"The model has no {kind} {name!r}. {remedy}")


class _Branch(NamedTuple):
    """A copy of the model, for the outputs that have the same dead times. Taps index the flattened history."""

    model: Model
    outputs: np.ndarray
    intervals: list[tuple[float, np.ndarray]]  # the seconds and taps of each part of a period with steady inputs
    reading_taps: np.ndarray  # the inputs under which the outputs are read


class Plant:
    """A model behind its dead times."""

    def __init__(self, make_model: Callable[[], Model], ports: Ports, dead_time: DeadTimes) -> None:
        self.model = make_model()
        self._ports = ports
        dead_times = np.maximum(_dead_time_matrix(dead_time, ports), self.model.least_dead_time)
        if dead_times.max() >= ports.duration:
            raise Refusal("A dead time is as long as the episode. Give both in seconds, and a longer duration.")
        delays = np.round(dead_times / ports.period, 9)
        self._history = np.zeros((int(delays.max()) + 2, len(ports.inputs)))  # of the inputs, newest first
        self._branches: list[_Branch] = []
        for row in np.unique(delays, axis=0):
            model = make_model() if self._branches else self.model
            intervals = _intervals(row, ports.period)
            for seconds, _ in intervals:
                model.prepare(seconds)
            # A discrete model's y[k] goes with the input u[k] that begins then, and not with the one that ends.
            reading_taps = _taps(np.maximum(np.ceil(row) - 1, 0) if model.sample_time else np.floor(row))
            self._branches.append(_Branch(model, np.flatnonzero((delays == row).all(1)), intervals, reading_taps))

    def start(self, rest: Rest, loads: np.ndarray) -> np.ndarray:
        """Puts the plant at rest, with its pipes full of the same inputs. Returns the outputs."""
        self._history[:] = inputs = self._ports.inputs_for(rest.action, loads)
        for branch in self._branches:
            branch.model.start(rest, loads)
        return self.model.read(inputs)

    def step(self, inputs: np.ndarray) -> np.ndarray:
        """Holds `inputs` for one period, and returns the outputs at its end."""
        history = self._history
        history[1:] = history[:-1]
        history[0] = inputs
        outputs = np.empty(len(self._ports.outputs))
        for model, rows, intervals, reading_taps in self._branches:
            for seconds, taps in intervals:
                model.advance(seconds, history.take(taps))
            outputs[rows] = model.read(history.take(reading_taps))[rows]
        return outputs

    def close(self) -> None:
        for branch in self._branches:
            branch.model.close()


def _dead_time_matrix(dead_time: DeadTimes, ports: Ports) -> np.ndarray:
    """Seconds (outputs, inputs). A key is an input, an output, or an (input, output) pair, and they add up."""
    matrix = np.zeros((len(ports.outputs), len(ports.inputs)))
    for key, seconds in dead_time.items():
        if key in ports.inputs:
            matrix[:, ports.inputs.index(key)] += seconds
        elif key in ports.outputs:
            matrix[ports.outputs.index(key)] += seconds
        elif isinstance(key, tuple) and len(key) == 2 and key[0] in ports.inputs and key[1] in ports.outputs:
            matrix[ports.outputs.index(key[1]), ports.inputs.index(key[0])] += seconds
        else:
            raise Refusal(
                f"dead_time names {key!r}. Name one of the loop's inputs ({', '.join(ports.inputs)}), one of its "
                f"outputs ({', '.join(ports.outputs)}), or a pair (input, output)."
            )
    return matrix


def _intervals(delays: np.ndarray, period: float) -> list[tuple[float, np.ndarray]]:
    """Cuts a period where a delayed input changes. `delays` (inputs,) are in periods, and need not be whole."""
    whole = np.floor(delays)
    fractions = np.round(delays - whole, 9)
    cuts = itertools.pairwise(np.unique([0.0, *fractions, 1.0]))
    return [(float(end - begin) * period, _taps(whole + (begin < fractions))) for begin, end in cuts]


def _taps(ages: np.ndarray) -> np.ndarray:
    """Where the flattened history holds each input's value of so many periods ago."""
    return ages.astype(int) * len(ages) + np.arange(len(ages))
