"""A linear python-control system as a plant, discretised once and exactly."""

from collections.abc import Collection
from typing import Any

import numpy as np
from scipy import linalg, optimize

from d4pg.control.plants.model import Model, Ports, Rest, whole_samples
from d4pg.errors import Refusal

StateSpace = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]  # A, B, C, D


class LinearModel(Model):
    def __init__(self, system: Any, ports: Ports) -> None:
        """`system` is a TransferFunction or a StateSpace, continuous or discrete."""
        rows = [system.output_labels.index(name) for name in ports.outputs]
        columns = [system.input_labels.index(name) for name in ports.inputs]
        if hasattr(system, "den"):
            a, b, c, d = _realise(system, rows, columns)
        else:
            a, b, c, d = system.A, system.B[:, columns], system.C[rows], system.D[np.ix_(rows, columns)]
        self._a, self._b, self._c, self._d = a, b, c, d
        self._ports = ports
        self._sample_time = ports.period if system.dt is True else system.dt  # 0 or None: continuous
        self._transitions: dict[float, tuple[np.ndarray, np.ndarray]] = {}
        self._state = np.zeros(len(a))

        # At rest, of_state @ x + of_inputs @ u = of_set_points @ r: no state changes, and the outputs are on target.
        controlled = len(ports.spans)
        of_state = np.vstack([a - np.eye(len(a)) if self._sample_time else a, c[:controlled]])
        of_inputs = np.vstack([b, d[:controlled]])
        row_sizes = np.linalg.norm(of_state, axis=1, keepdims=True)
        row_sizes[row_sizes == 0] = 1
        self._of_inputs = of_inputs / row_sizes
        self._of_set_points = np.eye(len(of_state))[:, len(a) :] / row_sizes
        self._solve_for_state = np.linalg.pinv(of_state / row_sizes)
        # The combinations of those equations in which the state cancels are conditions on the inputs alone.
        self._without_state = linalg.null_space((of_state / row_sizes).T).T

    def find_rest(self, set_points: np.ndarray, loads: np.ndarray) -> Rest | None:
        ports = self._ports
        wanted = self._of_set_points @ set_points - self._of_inputs @ ports.inputs_for(ports.middle, loads)
        effect = self._of_inputs[:, : len(ports.middle)] * ports.half_range
        matrix, target = self._without_state @ effect, self._without_state @ wanted
        scale = np.abs(matrix).max(initial=0) or 1.0
        position = optimize.lsq_linear(matrix / scale, target / scale, (-1, 1), "bvls").x
        tolerance = 1e-6 * np.linalg.norm(self._of_set_points * ports.spans, axis=0).min()
        if np.linalg.norm(matrix @ position - target) > tolerance:
            return None
        return Rest(ports.middle + ports.half_range * position, self._solve_for_state @ (wanted - effect @ position))

    def start(self, rest: Rest, loads: np.ndarray) -> None:
        self._state = rest.state

    def prepare(self, intervals: Collection[float]) -> None:
        states, inputs = self._b.shape
        for seconds in intervals:
            # With the held inputs as further states, one matrix function gives both parts of the transition.
            joint = np.block([[self._a, self._b], [np.zeros((inputs, states + inputs))]])
            if self._sample_time:
                joint[states:, states:] = np.eye(inputs)
                joint = np.linalg.matrix_power(joint, whole_samples(seconds, self._sample_time))
            else:
                joint = linalg.expm(joint * seconds)
            self._transitions[seconds] = joint[:states, :states].copy(), joint[:states, states:].copy()

    def advance(self, seconds: float, inputs: np.ndarray) -> None:
        of_state, of_inputs = self._transitions[seconds]
        self._state = of_state.dot(self._state) + of_inputs.dot(inputs)

    def read(self, inputs: np.ndarray) -> np.ndarray:
        return self._c.dot(self._state) + self._d.dot(inputs)


def _realise(system: Any, rows: list[int], columns: list[int]) -> StateSpace:
    """A state-space form of a matrix of transfer functions. python-control needs Slycot for more than one."""
    import control

    blocks, b_parts, c_parts = [], [], []
    d = np.zeros((len(rows), len(columns)))
    for i, row in enumerate(rows):
        for j, column in enumerate(columns):
            numerator, denominator = system.num[row][column], system.den[row][column]
            if len(numerator) > len(denominator):
                raise Refusal(
                    f"The transfer function from {system.input_labels[column]!r} to {system.output_labels[row]!r} is "
                    "improper: it has more zeros than poles, so it cannot be simulated. Add the missing lags."
                )
            entry = control.tf2ss(control.tf(numerator, denominator), method="scipy")
            blocks.append(entry.A)
            b_parts.append(entry.B * np.eye(len(columns))[j])
            c_parts.append(entry.C * np.eye(len(rows))[:, [i]])
            d[i, j] = entry.D.item()
    a, b, c = linalg.block_diag(*blocks), np.vstack(b_parts), np.hstack(c_parts)
    if not a.size:
        return np.zeros((0, 0)), b, c, d
    a, (scales, _) = linalg.matrix_balance(a, permute=False, separate=True)
    b, c = b / scales[:, None], c * scales
    if len(blocks) > 1:
        # Entries that share an integrator or an unstable pole must share its state, or the copies drift apart.
        basis = _invariant_subspace(a.T, c.T)
        a, b, c = basis.T @ a @ basis, basis.T @ b, c @ basis
        basis = _invariant_subspace(a, b)
        a, b, c = basis.T @ a @ basis, basis.T @ b, c @ basis
    return a, b, c, d


def _invariant_subspace(matrix: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """An orthonormal basis of the Krylov subspace of `vectors`, `matrix @ vectors`, ... (Arnoldi's iteration)."""
    basis = np.zeros((len(matrix), 0))
    waiting = [(vector, np.linalg.norm(vector)) for vector in vectors.T]
    while waiting:
        vector, size = waiting.pop(0)
        for _ in range(2):  # the second pass removes the rounding error of the first
            vector = vector - basis @ (basis.T @ vector)
        if np.linalg.norm(vector) > 1e-10 * size:
            basis = np.column_stack([basis, vector / np.linalg.norm(vector)])
            waiting.append((matrix @ basis[:, -1], np.linalg.norm(matrix)))
    return basis
