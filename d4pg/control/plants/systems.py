"""python-control's systems as models of a plant: linear ones exactly, and nonlinear ones by integration.

Every tolerance here is relative to the episode's length and to the signals' ranges, so the units do not matter.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import control
import numpy as np
from scipy import integrate, linalg, optimize

from d4pg.control.plants.plant import Model, Ports, Rest, refuse_unknown
from d4pg.errors import Refusal

StateSpace = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]  # A, B, C, D

_REST_TOLERANCE = 1e-5  # of a set-point's range, and of a state's size
# Weights in the search for a rest. To stay put comes first, and to stay on the set-points has a weight of 1.
_STAYING_PUT = 1e3
_UNCONTROLLED = 1e-4  # of the drift that no controlled output shows, such as the angle of a motor that holds a speed
_PREFERENCE = 1e-7  # among equal rests, for the one with the actuators nearest to their middle
# A pole that moves its mode by less in an episode is an integrator. No repeated pole lies on so odd a number.
_SLOW = math.exp(-4)


def model_of(system: object, ports: Ports, parameters: dict[str, Any]) -> Model:
    if isinstance(system, control.TransferFunction | control.StateSpace):
        refuse_unknown(parameters, (), "parameter")
        return LinearModel(system, ports)
    if isinstance(system, control.NonlinearIOSystem):
        return NonlinearModel(system, ports, parameters)
    raise Refusal(
        f"A {type(system).__name__} cannot be simulated. Give a python-control transfer function, state-space "
        "system or nonlinear system, or the path of an FMU."
    )


class _SystemModel(Model):
    """What the two kinds share: where the Loop's signals are among the system's, and its time base."""

    def __init__(self, system: Any, ports: Ports) -> None:
        refuse_unknown(ports.inputs, system.input_labels, "input")
        refuse_unknown(ports.outputs, system.output_labels, "output")
        self._system = system
        self._ports = ports
        self._rows = [system.output_labels.index(name) for name in ports.outputs]
        self._columns = [system.input_labels.index(name) for name in ports.inputs]
        self.sample_time = ports.period if system.dt is True else float(system.dt or 0)
        if idle := [name for name in system.input_labels if name not in ports.inputs]:
            self.unreachable_remedy = (
                f"Its other inputs ({', '.join(idle)}) are held at 0. Give one a value with "
                f"disturbances={{{idle[0]!r}: (value, value)}}, narrow set_points, or widen actuators."
            )

    def _delay_feed_through(self, passes_through: np.ndarray) -> None:
        """No controller can read y[k] before it has chosen u[k], so a discrete path from one to the other waits."""
        self.least_dead_time = self.sample_time * passes_through


class LinearModel(_SystemModel):
    """A TransferFunction or a StateSpace. A discrete one is kept as rates too: (x[k+1] - x[k]) / dt = A x + B u."""

    def __init__(self, system: Any, ports: Ports) -> None:
        super().__init__(system, ports)
        if isinstance(system, control.TransferFunction):
            a, b, c, d = _realise(system, self._rows, self._columns)
        else:
            a, b, c, d = system.A, system.B[:, self._columns], system.C[self._rows], system.D
            d = d[np.ix_(self._rows, self._columns)]
        if self.sample_time:
            a = (a - np.eye(len(a))) / self.sample_time
            b = b / self.sample_time

        # The system's own response, over the frequencies of an episode, gives each output's size and a check.
        points = 1 / ports.duration + 1j * np.geomspace(1 / ports.duration, 1 / ports.period, 5)
        response = system(np.exp(points * self.sample_time) if self.sample_time else points, squeeze=False)
        input_sizes = ports.inputs_for(ports.half_range, np.abs(ports.load_ranges).max(0))
        expected = response[np.ix_(self._rows, self._columns)].transpose(2, 0, 1) * input_sizes
        output_sizes = np.abs(expected).max((0, 2))[:, None]
        output_sizes[output_sizes == 0] = 1

        units = _balancing_units(a * ports.period, b * input_sizes * ports.period, c / output_sizes)
        a, b, c, settling = self._in_modes(a * units / units[:, None], b / units[:, None], c * units)
        a_lasting, b_lasting, c_lasting = a[settling:, settling:], b[settling:], c[:, settling:]
        basis, inverse, seen = _minimal(a_lasting, b_lasting * input_sizes, c_lasting / output_sizes, ports.duration)
        self._a = linalg.block_diag(a[:settling, :settling], inverse @ a_lasting @ basis)
        self._b = np.vstack([b[:settling], inverse @ b_lasting])
        self._c = np.hstack([c[:, :settling], c_lasting @ basis])
        self._d = d
        for point, wanted in zip(points, expected, strict=True):
            if not np.all(np.abs(self._response_at(point) * input_sizes - wanted) <= 1e-3 * output_sizes):
                raise Refusal(
                    "The model's coefficients lose its response to rounding. Give it in continuous time or with a "
                    "longer sample time, or as a state-space system that is built from parts of low order."
                )
        self._delay_feed_through(np.abs(d) * input_sizes > 1e-6 * output_sizes)
        self._set_up_rest(settling, seen)
        self._transitions: dict[float, list[np.ndarray]] = {}
        self._state = np.zeros(len(self._a))

    def _in_modes(self, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
        """A, B and C in two separate blocks: so many modes that settle, and then the integrating and unstable ones.

        Each block is triangular, so its powers keep their digits where a companion matrix's would not.
        """
        if not len(a):
            return a, b, c, 0

        def settles(real: float, imaginary: float) -> bool:
            pole, dt = complex(real, imaginary), self.sample_time
            growth = (abs(1 + pole * dt) - 1) / dt if dt else real
            return growth < _SLOW / self._ports.duration < abs(pole)

        a, rotation, settling = linalg.schur(a, sort=settles)
        b = rotation.T @ b
        c = c @ rotation
        if 0 < settling < len(a):
            coupling = linalg.solve_sylvester(
                a[:settling, :settling], -a[settling:, settling:], -a[:settling, settling:]
            )
            b[:settling] -= coupling @ b[settling:]
            c[:, settling:] += c[:, :settling] @ coupling
        return a, b, c, settling

    def _response_at(self, point: complex) -> np.ndarray:
        rate = np.expm1(point * self.sample_time) / self.sample_time if self.sample_time else point
        return self._c @ np.linalg.solve(rate * np.eye(len(self._a)) - self._a, self._b) + self._d

    def _set_up_rest(self, settling: int, seen: np.ndarray) -> None:
        """States the conditions of a rest as rows on (the lasting modes, the inputs). `seen` is from `_minimal`."""
        ports, a, b, c = self._ports, self._a, self._b, self._c
        controlled = len(ports.spans)
        self._settled = -np.linalg.solve(a[:settling, :settling], b[:settling])  # the settling modes, from the inputs
        outputs = np.hstack([c[:, settling:], c[:, :settling] @ self._settled + self._d])
        drifts = seen @ np.hstack([a[settling:, settling:], b[settling:]]) * ports.duration
        self._conditions = np.vstack([outputs[:controlled] / ports.spans[:, None], *drifts])
        drift_weights = np.where(np.arange(len(c)) < controlled, _STAYING_PUT, _UNCONTROLLED)
        self._weights = np.concatenate([np.ones(controlled), np.tile(drift_weights, len(drifts))])

    def find_rest(self, set_points: np.ndarray, loads: np.ndarray) -> Rest:
        ports, weights = self._ports, self._weights
        of_modes, of_inputs = np.hsplit(self._conditions, [-len(loads)])
        matrix = np.hstack([of_modes, of_inputs[:, : len(ports.middle)] * ports.half_range])
        target = -of_inputs @ ports.inputs_for(ports.middle, loads)
        target[: len(set_points)] += set_points / ports.spans
        bounds = np.concatenate([np.full(of_modes.shape[1], np.inf), np.ones(len(ports.middle))])
        weighted = np.vstack([weights[:, None] * matrix, _PREFERENCE * np.eye(len(bounds))])
        found = optimize.lsq_linear(weighted, np.pad(weights * target, (0, len(bounds))), (-bounds, bounds), "bvls").x
        modes, position = np.split(found, [-len(ports.middle)])
        action = ports.middle + ports.half_range * position
        state = np.concatenate([self._settled @ ports.inputs_for(action, loads), modes])
        return Rest(action, state, np.abs(matrix @ found - target)[weights >= 1].max() < _REST_TOLERANCE)

    def start(self, rest: Rest, loads: np.ndarray) -> None:
        self._state = rest.state

    def prepare(self, seconds: float) -> None:
        super().prepare(seconds)
        # With the held inputs as further states, one matrix function gives both parts of the transition. They are
        # scaled to weigh no more than the states, since the largest entry sets the exponential's rounding.
        states, inputs = self._b.shape
        size = np.abs(self._b).max(initial=0) * seconds or 1.0
        joint = np.block([[self._a, self._b / size], [np.zeros((inputs, states + inputs))]])
        if dt := self.sample_time:
            joint = np.linalg.matrix_power(np.eye(len(joint)) + joint * dt, round(seconds / dt))
        else:
            joint = linalg.expm(joint * seconds)
        self._transitions[seconds] = [joint[:states, :states].copy(), joint[:states, states:] * size]

    def advance(self, seconds: float, inputs: np.ndarray) -> None:
        of_state, of_inputs = self._transitions[seconds]
        self._state = of_state.dot(self._state) + of_inputs.dot(inputs)

    def read(self, inputs: np.ndarray) -> np.ndarray:
        return self._c.dot(self._state) + self._d.dot(inputs)


def _realise(system: Any, rows: list[int], columns: list[int]) -> StateSpace:
    """Each transfer function in companion form, side by side. SciPy's conversion would drop small coefficients."""
    blocks, b_parts, c_parts = [], [], []
    d = np.zeros((len(rows), len(columns)))
    for i, j in np.ndindex(d.shape):
        numerator, denominator = system.num[rows[i]][columns[j]], system.den[rows[i]][columns[j]]
        if len(numerator) > len(denominator):
            raise Refusal(
                f"The transfer function from {system.input_labels[columns[j]]!r} to {system.output_labels[rows[i]]!r} "
                "is improper: it has more zeros than poles, so it cannot be simulated. Add the missing lags."
            )
        order = len(denominator) - 1
        numerator = np.pad(numerator, (order + 1 - len(numerator), 0)) / denominator[0]
        feedback = denominator[1:] / denominator[0]
        first_state = np.eye(order, 1)
        blocks.append(np.eye(order, k=-1) - first_state * feedback)
        b_parts.append(first_state * np.eye(len(columns))[j])
        c_parts.append(np.eye(len(rows))[:, [i]] * (numerator[1:] - numerator[0] * feedback))
        d[i, j] = numerator[0]
    return linalg.block_diag(*blocks), np.vstack(b_parts), np.hstack(c_parts), d


def _balancing_units(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """A unit for each state in which it takes about as much from the other signals as it gives. B and C are scaled."""
    couplings = np.block([[np.abs(a), np.abs(b).sum(1, keepdims=True)], [np.abs(c).sum(0), 0]])
    np.fill_diagonal(couplings, 0)
    with np.errstate(invalid="ignore"):  # SciPy casts the scales to integers, which it then does not use
        _, (units, _) = linalg.matrix_balance(couplings, permute=False, separate=True)
    return units[:-1] / units[-1]


def _minimal(a: np.ndarray, b: np.ndarray, c: np.ndarray, duration: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Keeps the modes that an input moves and an output shows, by Ho and Kalman's method. B and C are scaled.

    Entries that share an integrator or an unstable pole must share its state, or the copies drift apart.
    Returns a basis of those modes, its left inverse, and their observability matrix (derivatives, outputs, modes).
    """
    time = 1 / np.abs(np.linalg.eigvals(a)).max(initial=1 / duration)
    powers = [np.linalg.matrix_power(a * time, power) for power in range(len(a) + 1)]
    observability = np.array([c @ power for power in powers])
    controllability = np.hstack([power @ b * time for power in powers])
    left, sizes, right = np.linalg.svd(np.vstack(list(observability)) @ controllability, full_matrices=False)
    kept = sizes > 1e-8 * max(sizes[0], 1e-3)
    basis = controllability @ right[kept].T / sizes[kept]
    return basis, left[:, kept].T @ np.vstack(list(observability)), observability @ basis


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


class NonlinearModel(_SystemModel):
    """A NonlinearIOSystem, or an interconnection. The state of its Rest is (2, states): the values, and their sizes."""

    def __init__(self, system: Any, ports: Ports, parameters: dict[str, Any]) -> None:
        super().__init__(system, ports)
        if system.nstates is None:
            raise Refusal("The nonlinear system does not say how many states it has. Give it states=.")
        self._spread = np.eye(system.ninputs)[:, self._columns]
        self._state = self._sizes = np.ones(system.nstates)
        self._time = 0.0
        self._centre = ports.inputs_for(ports.middle, ports.load_ranges.mean(0))
        self._first_rest: list[np.ndarray] = []  # once it is found, later searches start from it
        self._guessed_values: list[float] = []  # for all states at once
        self._run_ends: dict[float, np.ndarray] = {}  # of an episode from each of those
        self._error: Exception | None = None  # the latest that the model's own functions raised
        self._solver_refusal: Refusal | None = None

        noting = _NotingReads({**system.params, **parameters})
        self._parameters: dict = noting
        with warnings.catch_warnings(action="ignore"):
            self._delay_feed_through(np.abs(self._effect_of_inputs(self._state, self._centre)[system.nstates :]) > 0)
        declared = [name for part in (system, *getattr(system, "syslist", ())) for name in part.params]
        self.parameter_names = tuple(dict.fromkeys(declared + noting.read))
        refuse_unknown(parameters, self.parameter_names, "parameter")
        self._parameters = dict(noting)

    def find_rest(self, set_points: np.ndarray, loads: np.ndarray) -> Rest:
        self._guessed_values = self._guessed_values or [1.0, 0.0, 100.0, *set_points.tolist()]
        with warnings.catch_warnings(action="ignore"):  # the search strays to where the model is undefined
            tried = []
            for guess in self._guesses():
                if (rest := self._solve(guess, set_points, loads, 1.0)).holds:
                    self._first_rest = self._first_rest or [rest.state]
                    return rest
                tried.append(guess)
            if self._solver_refusal and not self._first_rest:
                raise self._solver_refusal
            if not tried:
                cause = f"raise {self._error!r}" if self._error else "give numbers that are not finite"
                raise Refusal(f"The model's functions {cause} with all states at any of {self._guessed_values}.")
            return self._solve(tried[0], set_points, loads, 1 / _STAYING_PUT)

    def _guesses(self) -> Iterator[np.ndarray]:
        """States from which to look for a rest. python-control's systems have no initial state of their own."""
        yield from self._first_rest
        for value in self._guessed_values:
            uniform = np.outer([value, 1.0], np.ones(len(self._state)))
            if value not in self._run_ends:
                self._run_ends[value] = self._run_from(*uniform)
            self._time = 0.0
            for guess in (self._run_ends[value], uniform):
                if np.isfinite(self._rates_and_outputs(guess[0], self._centre)).all():
                    yield guess

    def _run_from(self, state: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Where an episode ends, with the inputs in the middle of their ranges."""
        self._time = 0.0
        self._state = state
        self._sizes, *_ = self._linearise(state, self._centre, sizes)
        try:
            for _ in range(round(self._ports.duration / self._ports.period)):
                self.advance(self._ports.period, self._centre)
        except Refusal as refusal:  # which may be about a state that the loop never visits
            self._solver_refusal = refusal
        return np.array([self._state, self._sizes])

    def _solve(self, guess: np.ndarray, set_points: np.ndarray, loads: np.ndarray, priority: float) -> Rest:
        """By least squares, which are scaled anew at each result. `priority` is the weight of the set-points."""
        ports = self._ports
        state, sizes = guess
        action = ports.middle

        def errors(state: np.ndarray, action: np.ndarray) -> np.ndarray:
            values = self._rates_and_outputs(state, ports.inputs_for(action, loads))
            offsets = values[len(state) :][: len(set_points)] - set_points
            return np.nan_to_num(np.concatenate([drift @ values[: len(state)] / sizes, offsets / ports.spans]), nan=1e9)

        def moved(unknowns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            # Each unknown starts at 1, which sets the size of the solver's differences. The sine bounds the action.
            shifts, angles = np.split(unknowns - 1, [len(state)])
            return state + sizes * shifts, ports.middle + ports.half_range * np.sin(first_angle + angles)

        def residuals(unknowns: np.ndarray) -> np.ndarray:
            return np.concatenate([weights * errors(*moved(unknowns)), _PREFERENCE * (unknowns - 1)])

        sizes, drift, is_free = self._linearise(state, ports.inputs_for(action, loads), sizes)
        for first_angle in (0, 0, 0.8, -0.8):  # noqa: B007  # the last two start outside a dead band
            weights = np.concatenate([np.where(is_free, _UNCONTROLLED, 1), np.full(len(set_points), priority)])
            start = np.ones(len(state) + len(action))
            state, action = moved(optimize.root(residuals, start, method="lm", options={"factor": 1, "eps": 1e-12}).x)
            sizes, drift, is_free = self._linearise(state, ports.inputs_for(action, loads), sizes)
            is_small = np.abs(errors(state, action)) < _REST_TOLERANCE
            if holds := bool(np.all(is_small | np.pad(is_free, (0, len(set_points))))):
                break
        return Rest(action, np.array([state, sizes]), holds)

    def _linearise(self, state: np.ndarray, inputs: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, ...]:
        """Measures the states in the model's own terms, from a rough idea of their `sizes`.

        Returns how far the inputs can move each state; the matrix from the rates to how far the states will drift;
        and which states are free to go on changing, since neither a rate nor a controlled output depends on them.
        """
        count = len(state)
        steps = 1e-6 * np.maximum(sizes, np.abs(state))
        slopes = _differences(lambda point: self._rates_and_outputs(point, inputs), state, steps) / steps
        # One implicit Euler step over much of an episode. No unstable pole lies on so odd a number.
        drift = np.linalg.inv(np.eye(count) * math.e / self._ports.duration - slopes[:count])
        reach = np.abs(drift) @ np.abs(self._effect_of_inputs(state, inputs)[:count]).sum(1)
        is_free = np.zeros(count, bool)
        for _ in range(count):
            is_free = ~slopes[:count][~is_free].any(0) & ~slopes[count:][: len(self._ports.spans)].any(0)
        return np.maximum(np.where(reach > 0, reach, sizes), 1e-3 * np.abs(state)), drift, is_free

    def _effect_of_inputs(self, state: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """The change of the rates and the outputs as each input moves inwards by a quarter of its range."""
        half_ranges = self._ports.inputs_for(self._ports.half_range, np.ptp(self._ports.load_ranges, axis=0) / 2)
        steps = np.copysign(half_ranges / 2, self._centre - inputs)
        return _differences(lambda point: self._rates_and_outputs(state, point), inputs, steps)

    def start(self, rest: Rest, loads: np.ndarray) -> None:
        self._state, self._sizes = rest.state
        self._time = 0.0

    def advance(self, seconds: float, inputs: np.ndarray) -> None:
        held, end = self._spread.dot(inputs), self._time + seconds
        if self.sample_time:
            for _ in range(round(seconds / self.sample_time)):
                self._state = self._update(self._time, self._state, held)
                self._time += self.sample_time
        elif len(self._state) and np.isfinite(self._state).all():
            self._state = self._integrate(end, held)
        self._time = end

    def _integrate(self, end: float, held: np.ndarray) -> np.ndarray:
        """By LSODA, which takes stiff models too, at a tenth of solve_ivp's cost for a call. NaN if it blows up."""
        options = {"rtol": 1e-7, "atol": 1e-8 * self._sizes, "mxstep": 10_000, "tfirst": True, "full_output": True}
        (_, state), report = integrate.odeint(self._update, self._state, (self._time, end), (held,), **options)
        if "successful" in report["message"]:
            return state
        # Where the solver gave up, a plant that blows up has huge rates, or none.
        if np.all(np.abs(self._update(self._time, state, held)) * self._ports.period < 1e3 * self._sizes):
            raise Refusal(
                "The solver, LSODA, cannot follow the model, whose rates jump back and forth. Smooth each switch, as "
                "with tanh(velocity / 0.01) in place of sign(velocity), or give the model in discrete time."
            )
        return np.full_like(state, np.nan)

    def read(self, inputs: np.ndarray) -> np.ndarray:
        return self._outputs(self._state, self._spread.dot(inputs))

    def _rates_and_outputs(self, state: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        held = self._spread.dot(inputs)
        update = self._update(self._time, state, held)
        rates = (update - state) / self.sample_time if self.sample_time else update
        return np.concatenate([rates, self._outputs(state, held)])

    def _update(self, time: float, state: np.ndarray, held: np.ndarray) -> np.ndarray:
        """The state's rate of change or, in discrete time, its next value."""
        return self._call(self._system.updfcn, time, state, held, len(state)) if len(state) else state

    def _outputs(self, state: np.ndarray, held: np.ndarray) -> np.ndarray:
        if self._system.outfcn is None:
            return state[self._rows]
        return self._call(self._system.outfcn, self._time, state, held, self._system.noutputs)[self._rows]

    def _call(self, function: Callable, time: float, state: np.ndarray, held: np.ndarray, size: int) -> np.ndarray:
        """NaN where the model is undefined, as at a negative level under math.sqrt, so that only the episode fails."""
        try:
            return np.asarray(function(time, state, held, self._parameters), float).reshape(size)
        except (ArithmeticError, ValueError) as error:
            self._error = error
            return np.full(size, np.nan)


def _differences(function: Callable[[np.ndarray], np.ndarray], point: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """(values, steps): the function's change as each coordinate takes its step, or 0 where it is undefined."""
    values = np.array([function(point), *(function(point + step) for step in np.diag(steps))])
    return np.nan_to_num(values[1:] - values[0], posinf=0, neginf=0).T
