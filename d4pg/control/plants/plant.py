"""A model together with its dead times, stepped one period at a time."""

import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from d4pg.control.plants.linear import LinearModel
from d4pg.control.plants.model import Model, Ports, Rest, refuse_unknown
from d4pg.control.plants.nonlinear import NonlinearModel
from d4pg.errors import Refusal, require

DeadTimes = Mapping[str | tuple[str, str], float]


class _Interval(NamedTuple):
    """A part of a period in which no delayed input changes."""

    seconds: float
    taps: np.ndarray  # (inputs,) where each input's value is, in the flattened history


class _Branch(NamedTuple):
    """A copy of the model, which gives those outputs that have the same dead time from each input."""

    model: Model
    outputs: np.ndarray
    intervals: list[_Interval]


class Plant:
    def __init__(self, source: object, ports: Ports, dead_time: DeadTimes, parameters: dict[str, Any]) -> None:
        """`source` is a python-control system or the path of an FMU."""
        self.model, self._ports = _make_model(source, ports, parameters), ports
        delays = np.round(_dead_time_matrix(dead_time, ports) / ports.period, 9)
        if delays.max() * ports.period >= ports.duration:
            raise Refusal("A dead time is as long as the episode. Give both in seconds, and a longer duration.")
        self._history = np.zeros((int(delays.max()) + 2, len(ports.inputs)))  # of the inputs, newest first
        self._branches: list[_Branch] = []
        for row in np.unique(delays, axis=0):
            model = _make_model(source, ports, parameters) if self._branches else self.model
            intervals = _intervals(row, ports.period)
            model.prepare({interval.seconds for interval in intervals})
            self._branches.append(_Branch(model, np.flatnonzero((delays == row).all(1)), intervals))

    def start(self, rest: Rest, loads: np.ndarray) -> np.ndarray:
        """Puts the plant at rest, with its pipes full of the same inputs. Returns the outputs."""
        self._history[:] = inputs = self._ports.inputs_for(rest.action, loads)
        for branch in self._branches:
            branch.model.start(rest, loads)
        return self.model.read(inputs)

    def step(self, inputs: np.ndarray) -> np.ndarray:
        """Holds `inputs` for one period, and returns the outputs at its end."""
        history, outputs = self._history, np.empty(len(self._ports.outputs))
        history[1:] = history[:-1]
        history[0] = inputs
        for model, rows, intervals in self._branches:
            for seconds, taps in intervals:
                delayed = history.take(taps)
                model.advance(seconds, delayed)
            outputs[rows] = model.read(delayed)[rows]
        return outputs

    def close(self) -> None:
        for branch in self._branches:
            branch.model.close()


def _make_model(source: Any, ports: Ports, parameters: dict[str, Any]) -> Model:
    if isinstance(source, str | os.PathLike):
        require("fmpy", "A Loop from an FMU", "fmu")
        from d4pg.control.plants.fmu import FmuModel

        return FmuModel(Path(source), ports, parameters)
    require("control", "A Loop from a python-control system", "control")
    import control

    if not isinstance(source, control.TransferFunction | control.NonlinearIOSystem):
        raise Refusal(
            f"A {type(source).__name__} cannot be simulated. Give a python-control transfer function, state-space "
            "system or nonlinear system, or the path of an FMU."
        )
    refuse_unknown(ports.inputs, source.input_labels, "input")
    refuse_unknown(ports.outputs, source.output_labels, "output")
    if isinstance(source, control.TransferFunction | control.StateSpace):
        refuse_unknown(parameters, (), "parameter")
        return LinearModel(source, ports)
    return NonlinearModel(source, ports, parameters)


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


def _intervals(delays: np.ndarray, period: float) -> list[_Interval]:
    """Cuts a period where a delayed input changes. `delays` (inputs,) are in periods, and need not be whole."""
    whole = np.floor(delays).astype(int)
    fractions = np.round(delays - whole, 9)
    cuts = np.unique([0.0, *fractions, 1.0])
    return [
        _Interval(float(end - begin) * period, (whole + (begin < fractions)) * len(delays) + np.arange(len(delays)))
        for begin, end in itertools.pairwise(cuts)
    ]
