"""A nonlinear python-control system as a plant."""

import contextlib
import warnings
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from scipy import integrate, optimize

from d4pg.control.plants.model import Model, Ports, Rest, refuse_unknown, whole_samples

_REST_TOLERANCE = 1e-5  # of a set-point's range, and of a state's size in one period
_PREFERENCE = 1e-6  # how much it counts, among equal rests, to stay near the first guess


class _NotingReads(dict):
    """Notes the keys that are asked for: a model may read a parameter that it does not declare."""

    def __init__(self, values: dict) -> None:
        super().__init__(values)
        self.read: list[str] = []

    def __getitem__(self, key: str) -> Any:
        self.read.append(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.read.append(key)
        return super().get(key, default)


class NonlinearModel(Model):
    def __init__(self, system: Any, ports: Ports, parameters: dict[str, Any]) -> None:
        """`system` is a NonlinearIOSystem or an interconnection of systems, continuous or discrete."""
        self._system, self._ports = system, ports
        self._rows = [system.output_labels.index(name) for name in ports.outputs]
        self._spread = np.eye(system.ninputs)[:, [system.input_labels.index(name) for name in ports.inputs]]
        self._sample_time = ports.period if system.dt is True else system.dt  # 0 or None: continuous
        self._state, self._time = np.zeros(system.nstates or 0), 0.0
        self._first_rest: np.ndarray | None = None  # its state is the guess for every later one

        self._parameters = noting = _NotingReads({**system.params, **parameters})
        with _failures_ignored():
            self._update(np.ones_like(self._state), self._spread.sum(1))
            self.read(np.ones(len(ports.inputs)))
        declared = [name for part in (system, *getattr(system, "syslist", ())) for name in part.params]
        self.parameter_names = tuple(dict.fromkeys(declared + noting.read))
        refuse_unknown(parameters, self.parameter_names, "parameter")
        self._parameters = dict(noting)  # type: ignore[assignment]

    def find_rest(self, set_points: np.ndarray, loads: np.ndarray) -> Rest | None:
        for guess in self._guesses(loads):
            with _failures_ignored():
                if (rest := self._solve(guess, set_points, loads)) is not None:
                    self._first_rest = rest.state if self._first_rest is None else self._first_rest
                    return rest
        return None

    def _guesses(self, loads: np.ndarray) -> Iterator[np.ndarray]:
        """States from which to look for a rest. python-control's systems have no initial state of their own."""
        if self._first_rest is not None:
            yield self._first_rest
        for size in (1.0, 0.0, 100.0):
            uniform = np.full(len(self._state), size)
            self._state, self._time = uniform, 0.0
            with _failures_ignored():
                for _ in range(round(self._ports.duration / self._ports.period)):
                    self.advance(self._ports.period, self._ports.inputs_for(self._ports.middle, loads))
            yield from (self._state, uniform)

    def _solve(self, guess: np.ndarray, set_points: np.ndarray, loads: np.ndarray) -> Rest | None:
        ports, sizes = self._ports, np.maximum(np.abs(guess), 1e-2)

        def rest_at(unknowns: np.ndarray) -> Rest:
            # Each unknown starts at 1, which sets the size of the solver's differences. The sine bounds the action.
            shifts, angles = np.split(unknowns - 1, [len(guess)])
            return Rest(ports.middle + ports.half_range * np.sin(angles), guess + sizes * shifts)

        def residuals(unknowns: np.ndarray) -> np.ndarray:
            action, self._state = rest_at(unknowns)
            inputs = ports.inputs_for(action, loads)
            update = self._update(self._state, self._spread @ inputs)
            rates = (update - self._state) / self._sample_time if self._sample_time else update
            errors = (self.read(inputs)[: len(set_points)] - set_points) / ports.spans
            return np.concatenate([rates * ports.period / sizes, errors, _PREFERENCE * (unknowns - 1)])

        self._time = 0.0
        start = np.ones(len(guess) + len(ports.middle))
        found = optimize.root(residuals, start, method="lm", options={"factor": 1})
        return rest_at(found.x) if np.abs(found.fun[: -len(start)]).max() < _REST_TOLERANCE else None

    def start(self, rest: Rest, loads: np.ndarray) -> None:
        self._state, self._time = rest.state, 0.0

    def prepare(self, intervals: Collection[float]) -> None:
        if self._sample_time:
            for seconds in intervals:
                whole_samples(seconds, self._sample_time)

    def advance(self, seconds: float, inputs: np.ndarray) -> None:
        held = self._spread.dot(inputs)
        if self._sample_time:
            for _ in range(whole_samples(seconds, self._sample_time)):
                self._state = self._update(self._state, held)
                self._time += self._sample_time
            return
        if len(self._state):
            # LSODA, which takes stiff models too, at a tenth of solve_ivp's cost for a call.
            times, arguments = (self._time, self._time + seconds), (held, self._parameters)
            path, report = integrate.odeint(
                self._rates, self._state, times, arguments, rtol=1e-7, mxstep=5000, tfirst=True, full_output=True
            )
            self._state = path[-1] if "successful" in report["message"] else np.full_like(self._state, np.nan)
        self._time += seconds

    def read(self, inputs: np.ndarray) -> np.ndarray:
        if self._system.outfcn is None:
            return self._state[self._rows]
        outputs = self._system.outfcn(self._time, self._state, self._spread.dot(inputs), self._parameters)
        return np.asarray(outputs, float).reshape(-1)[self._rows]

    def _rates(self, time: float, state: np.ndarray, held: np.ndarray, parameters: dict) -> np.ndarray:
        return np.asarray(self._system.updfcn(time, state, held, parameters), float).reshape(-1)

    def _update(self, state: np.ndarray, held: np.ndarray) -> np.ndarray:
        """The state's rate of change or, in discrete time, its next value."""
        return self._rates(self._time, state, held, self._parameters) if len(state) else state


@contextlib.contextmanager
def _failures_ignored() -> Iterator[None]:
    """Ignores a model's errors at states where it is undefined, such as a negative level under a square root."""
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(ArithmeticError, ValueError):
        yield
