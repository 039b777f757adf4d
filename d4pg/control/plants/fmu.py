"""A co-simulation FMU, of FMI 2 or 3, as a plant."""

import contextlib
import functools
import hashlib
import os
import re
import shutil
import weakref
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import fmpy
import numpy as np
from fmpy.fmi1 import FMICallException
from fmpy.simulation import apply_start_values
from scipy import optimize

from d4pg.control.plants.plant import Model, Ports, Rest, refuse_unknown
from d4pg.errors import Refusal

_FLOATS = ("Real", "Float64", "Float32")
_REST_TOLERANCE = 1e-3  # of a set-point's range
_PREFERENCE = 1e-5  # how much it counts, among equal rests, to keep the actuators in the middle
_SAMPLES_AT_REST = 4
_NEWTON_STEPS = 6
_FAILED = 1e6  # the error that stands for a run in which the FMU fails


@dataclass
class _Searches:
    """What has been found out about the rests of one plant."""

    rests: dict[bytes, Rest] = field(default_factory=dict)  # by their set-points and loads
    first: optimize.OptimizeResult | None = None  # each later search starts from its solution, with its Jacobian


@functools.lru_cache(maxsize=16)
def _searches_of(plant: str) -> _Searches:
    """A worker has many copies of one Loop, and a search costs many episodes, so the copies share them."""
    return _Searches()


class FmuModel(Model):
    """An FMU's state cannot be set, so it is run to its rest: one episode's time of approach, and one of holding."""

    starts = 32
    unreachable_remedy = "Narrow set_points, widen actuators, or lengthen duration, within which an FMU must settle."

    def __init__(self, path: Path, ports: Ports, parameters: dict[str, Any]) -> None:
        self._path = path
        self._ports = ports
        self._parameters = parameters
        self._description = _read_description(path)
        self._variables = {variable.name: variable for variable in self._description.modelVariables}
        self._check_names()
        self._inputs = [self._variables[name] for name in ports.inputs]
        self._outputs = [self._variables[name] for name in ports.outputs]
        self._lowest, self._highest = np.array([self._bounds_of(index) for index in range(len(ports.inputs))]).T
        self.sample_time = float(self._description.coSimulation.fixedInternalStepSize or 0)
        self._is_fmi2 = self._description.fmiVersion.startswith("2")
        self._folder = fmpy.extract(path)
        self._remove_folder = weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        self._instance: Any = None
        self._can_reset = True
        self._has_failed = False
        self._time = 0.0
        self._searches = _searches_of(repr((hashlib.sha256(path.read_bytes()).digest(), ports, parameters)))

    def _check_names(self) -> None:
        def named(*causalities: str) -> list[str]:
            return [name for name, variable in self._variables.items() if variable.causality in causalities]

        refuse_unknown(self._ports.inputs, named("input"), "input")
        refuse_unknown(set(self._ports.outputs) - set(named("local")), named("output"), "output")
        self.parameter_names = tuple(named("parameter"))
        refuse_unknown(self._parameters, self.parameter_names, "parameter")
        for name in (*self._ports.inputs, *self._ports.outputs):
            variable = self._variables[name]
            if variable.type not in _FLOATS or variable.dimensions:
                raise Refusal(f"The FMU's {name!r} is not a single real number. Give the model a port that is one.")

    def _bounds_of(self, index: int) -> tuple[float, float]:
        """The bounds that an input declares. Its range must lie within them, and a load on an actuator stops there."""
        ports, variable = self._ports, self._inputs[index]
        lowest = float(variable.min or getattr(variable.declaredType, "min", None) or "-inf")
        highest = float(variable.max or getattr(variable.declaredType, "max", None) or "inf")
        is_actuator = index < len(ports.middle)
        ends = ports.load_ranges[:, index]
        low, high = ports.middle[index] + ports.half_range[index] * np.array([-1, 1]) if is_actuator else ends
        if max(lowest - low, high - highest) > 1e-9 * (high - low):
            raise Refusal(
                f"The FMU takes {variable.name} from {lowest:g} to {highest:g}, and not from {low:g} to {high:g}. "
                f"Narrow its range in {'actuators' if is_actuator else 'disturbances'}."
            )
        return lowest, highest

    def find_rest(self, set_points: np.ndarray, loads: np.ndarray) -> Rest:
        key, rests = set_points.tobytes() + loads.tobytes(), self._searches.rests
        if key not in rests:
            rests[key] = self._solve(set_points, loads)
        return rests[key]

    def _solve(self, set_points: np.ndarray, loads: np.ndarray) -> Rest:
        """The action of the approach fills an integrator, such as a tank, and the action at rest balances it."""
        ports = self._ports

        def rest_at(positions: np.ndarray, holds: bool = True) -> Rest:
            approach, holding = ports.middle + ports.half_range * (positions.reshape(2, -1) - 2)
            return Rest(holding, approach, holds)

        def residuals(positions: np.ndarray) -> np.ndarray:
            outputs = self._run_to(rest_at(positions), loads)[:, : len(set_points)]
            errors = np.nan_to_num((outputs - set_points) / ports.spans, nan=_FAILED).clip(-_FAILED, _FAILED)
            return np.concatenate([errors.ravel(), _PREFERENCE * (positions - 2)])

        if (first := self._searches.first) is not None:
            positions = first.x
            for _ in range(_NEWTON_STEPS):  # a linear plant needs one
                errors = residuals(positions)
                if np.abs(errors).max() < _REST_TOLERANCE / 2:
                    return rest_at(positions)
                positions = np.clip(positions - np.linalg.lstsq(first.jac, errors)[0], 1, 3)

        # Positions run from 1 to 3, since the solver's differences are relative and must exceed the FMU's own error.
        starts = [np.full(2 * len(ports.middle), position) for position in (2.0, 1.2, 2.8)]
        start = next((start for start in starts if residuals(start).max() < _FAILED), starts[0])
        found = optimize.least_squares(
            residuals, start, bounds=(1, 3), method="dogbox", diff_step=1e-4, xtol=1e-6, ftol=1e-3, max_nfev=30
        )
        if holds := np.abs(found.fun).max() < _REST_TOLERANCE:
            self._searches.first = self._searches.first or found
        return rest_at(found.x, holds)

    def start(self, rest: Rest, loads: np.ndarray) -> None:
        self._run_to(rest, loads)

    def _run_to(self, rest: Rest, loads: np.ndarray) -> np.ndarray:
        """Returns the outputs (samples, outputs) at a few times in the second half of the holding."""
        ports = self._ports
        steps = max(round(ports.duration / ports.period / (2 * _SAMPLES_AT_REST)), 1)
        approach, holding = ports.inputs_for(rest.state, loads), ports.inputs_for(rest.action, loads)
        self._initialise(approach)
        self.advance(ports.period, approach, 2 * _SAMPLES_AT_REST * steps)
        self.advance(ports.period, holding, _SAMPLES_AT_REST * steps)
        samples = []
        for _ in range(_SAMPLES_AT_REST):
            self.advance(ports.period, holding, steps)
            samples.append(self.read(holding))
        return np.array(samples)

    def _initialise(self, inputs: np.ndarray) -> None:
        # Some FMUs crash after about 1,000 instantiations, so one instance is reset for as long as it allows.
        if self._instance is not None and self._can_reset and not self._has_failed:
            try:
                self._instance.reset()
            except FMICallException:
                self._can_reset = False
        if self._instance is None or not self._can_reset or self._has_failed:
            self._instantiate()
        stored = self._description.defaultExperiment
        self._time = float(getattr(stored, "startTime", None) or 0)
        experiment = {"startTime": self._time, "tolerance": float(getattr(stored, "tolerance", None) or 0) or None}
        try:
            apply_start_values(self._instance, self._description, self._parameters)
            if self._is_fmi2:
                self._instance.setupExperiment(**experiment)
                self._instance.enterInitializationMode()
            else:
                self._instance.enterInitializationMode(**experiment)
            self._write(inputs)
            self._instance.exitInitializationMode()
        except Exception as error:  # FMPy raises no narrower kind
            raise Refusal(
                f"{self._path.name} cannot be initialised with the parameters {self._parameters} ({error}). "
                "Check their values and types, and the ranges of the inputs."
            ) from None

    def _instantiate(self) -> None:
        self._free()
        folder = Path.cwd()
        self._has_failed = False
        try:
            self._instance = fmpy.instantiate_fmu(self._folder, self._description, "CoSimulation")
        except Exception as error:  # FMPy raises no narrower kind
            os.chdir(folder)  # it loads the library from the library's folder, and stays there if that fails
            raise Refusal(
                f"{self._path.name} does not start here ({error}). Export it again for this machine."
            ) from None

    def prepare(self, seconds: float) -> None:
        super().prepare(seconds)
        if seconds != self._ports.period and not self._description.coSimulation.canHandleVariableCommunicationStepSize:
            raise Refusal(f"{self._path.name} takes steps of one size only. Make each dead time whole periods.")

    def advance(self, seconds: float, inputs: np.ndarray, count: int = 1) -> None:
        """After a call that fails, the standard allows no further ones, so the outputs are NaN until a reset."""
        if self._has_failed:
            return
        self._has_failed = True  # unless every call below succeeds
        with contextlib.suppress(FMICallException):
            self._write(inputs)
            for _ in range(count):
                flags = self._instance.doStep(self._time, seconds)
                if not self._is_fmi2:  # FMI 2 asks to end by its status, which FMPy raises
                    _, asks_to_end, returned_early, _ = flags
                    if asks_to_end or returned_early:
                        return
                self._time += seconds
            self._has_failed = False

    def _write(self, inputs: np.ndarray) -> None:
        for variable, value in zip(self._inputs, inputs.clip(self._lowest, self._highest).tolist(), strict=True):
            getattr(self._instance, f"set{variable.type}")([variable.valueReference], [value])

    def read(self, inputs: np.ndarray) -> np.ndarray:
        if not self._has_failed:
            with contextlib.suppress(FMICallException):
                values = [getattr(self._instance, f"get{each.type}")([each.valueReference]) for each in self._outputs]
                return np.ravel(values)
        self._has_failed = True
        return np.full(len(self._outputs), np.nan)

    def _free(self) -> None:
        """FMPy unloads the library too, which clears whatever it has leaked."""
        if self._instance is not None:
            self._instance.freeInstance()
            self._instance = None

    def close(self) -> None:
        self._free()
        self._remove_folder()


def _read_description(path: Path) -> Any:
    """Refuses a file that cannot serve as a plant on this machine, before any of its code is loaded."""
    if not path.is_file():
        raise Refusal(f"There is no file {str(path)!r}. Give a python-control system, or the path of an FMU.")
    try:
        description = fmpy.read_model_description(path, validate=False)
    except Exception as error:  # FMPy raises no narrower kind
        raise Refusal(f"{path.name} cannot be read as an FMU ({error}). Export it again.") from None
    if description.fmiVersion.startswith("1") or description.coSimulation is None:
        raise Refusal(f"{path.name} is not a co-simulation FMU of FMI 2 or 3. Export it again as one.")
    with zipfile.ZipFile(path) as archive:
        platforms = {name.split("/")[1] for name in archive.namelist() if re.match(r"binaries/[^/]+/.", name)}
    needed = fmpy.platform if description.fmiVersion.startswith("2") else fmpy.platform_tuple
    if needed not in platforms:
        raise Refusal(
            f"{path.name} has no binary for this machine ({needed}); it has {', '.join(sorted(platforms)) or 'none'}. "
            "Export it for this platform or, if it holds its sources, run `fmpy compile` on it."
        )
    return description
