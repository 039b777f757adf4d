"""A graph's operations as C statements on flat arrays of floats, for a batch of one."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from d4pg.policy.graph import Graph, Shape


class Array(NamedTuple):
    """A value of the graph, as C holds it."""

    name: str  # a C expression
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def axes(self) -> dict[str, int]:
        """A loop variable for each axis, and its count."""
        return {f"i{axis}": size for axis, size in enumerate(self.shape)}

    def at(self, *indices: str) -> str:
        """One element. The indices line up with the last axes, and an axis of size one is broadcast."""
        aligned = zip(self.shape, indices[len(indices) - len(self.shape) :], strict=True)
        strides = [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        terms = [f"({i}) * {stride}L" for (size, i), stride in zip(aligned, strides, strict=True) if size > 1]
        return f"{self.name}[{' + '.join(terms) or 0}]"


def loops(counts: dict[str, int], body: str) -> str:
    """Nested loops around one statement, outermost first."""
    return "".join(f"for (long {name} = 0; {name} < {count}; {name}++) " for name, count in counts.items()) + body


def _elementwise(expression: str, out: Array, *operands: Array) -> list[str]:
    value = expression.format(*(operand.at(*out.axes) for operand in operands))
    return [loops(out.axes, f"{out.at(*out.axes)} = {value};")]


def _zeroed(out: Array) -> str:
    return loops({"i": out.size}, f"{out.name}[i] = 0.0f;")


def _copied_into(out: Array, x: Array, offsets: dict[int, int]) -> str:
    """`offsets` says, for some axes, where in `out` the copy starts."""
    moved = [f"{index} + {offsets.get(axis, 0)}" for axis, index in enumerate(x.axes)]
    return loops(x.axes, f"{out.at(*moved)} = {x.at(*x.axes)};")


def _add_product(total: str, element: str, kernel: Array, first_row: str, rows: int) -> str:
    """Adds a vector times `rows` rows of a kernel to `total`, in which j is the column. `element` has {k} for the row.

    The inner loop runs along memory, and takes four rows at a time to spare loads and stores.
    """
    columns = kernel.shape[-1]

    def product(k: str) -> str:
        return f"{element.format(k=k)} * {kernel.name}[({first_row} + {k}) * {columns}L + j]"

    four_rows = " + ".join(product(f"4 * k + {offset}") for offset in range(4))
    parts = [loops({"k": rows // 4, "j": columns}, f"{total} += {four_rows};")] if rows >= 4 else []
    parts += [loops({"j": columns}, f"{total} += {product(str(k))};") for k in range(rows // 4 * 4, rows)]
    return "{\n        " + "\n        ".join(parts) + "\n    }"


def _matmul(out: Array, x: Array, kernel: Array) -> list[str]:
    width, columns = kernel.shape
    body = _add_product(f"{out.name}[r * {columns}L + j]", f"{x.name}[r * {width}L + {{k}}]", kernel, "0", width)
    return [_zeroed(out), loops({"r": x.size // width}, body)]


def _mean(out: Array, x: Array) -> list[str]:
    width = x.shape[-1]
    total = loops({"k": width}, f"sum += {x.name}[r * {width}L + k];")
    return [loops({"r": out.size}, f"{{ float sum = 0.0f; {total}\n      {out.name}[r] = sum / {width}.0f; }}")]


def _argmax(out: Array, x: Array) -> list[str]:
    width = x.shape[-1]
    search = loops({"k": width}, f"{{ if ({x.name}[r * {width}L + k] > {x.name}[r * {width}L + best]) best = k; }}")
    return [loops({"r": out.size}, f"{{ long best = 0; {search}\n      {out.name}[r] = (float)best; }}")]


def _slice(out: Array, x: Array, start: int, stop: int) -> list[str]:
    *leading, last = out.axes
    return [loops(out.axes, f"{out.at(*out.axes)} = {x.at(*leading, f'{last} + {start}')};")]


def _concat(out: Array, x: Array, y: Array, axis: int) -> list[str]:
    return [_copied_into(out, x, {}), _copied_into(out, y, {axis: x.shape[axis]})]


def _pad(out: Array, x: Array, top: int, bottom: int, left: int, right: int) -> list[str]:
    return [_zeroed(out), _copied_into(out, x, {1: top, 2: left})]


def _window(out: Array, height: int, width: int) -> dict[str, int]:
    """Loops over each pixel (y, x) of the result, and each place (u, v) in its window."""
    return {"y": out.shape[1], "x": out.shape[2], "u": height, "v": width}


def _convolve(out: Array, images: Array, kernel: Array, height: int, width: int, *moves: int) -> list[str]:
    (down, across, row_dilation, column_dilation), channels = moves, images.shape[3]
    pixel = images.at("0", f"y * {down} + u * {row_dilation}", f"x * {across} + v * {column_dilation}", "{k}")
    body = _add_product(out.at("0", "y", "x", "j"), pixel, kernel, f"(u * {width} + v) * {channels}L", channels)
    return [_zeroed(out), loops(_window(out, height, width), body)]


def _pool(update: str, out: Array, images: Array, height: int, width: int, down: int, across: int) -> list[str]:
    pixel = images.at("0", f"y * {down} + u", f"x * {across} + v", "j")
    body = update.format(result=out.at("0", "y", "x", "j"), pixel=pixel, count=height * width)
    return [_zeroed(out), loops(_window(out, height, width) | {"j": out.shape[3]}, body)]


_EXPRESSIONS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "relu": "{0} > 0.0f ? {0} : 0.0f",
    "tanh": "tanhf({0})",
    "exp": "expf({0})",
    "log": "logf({0})",
    "sqrt": "sqrtf({0})",
    "round": "rintf({0})",
    "sigmoid": "0.5f + 0.5f * tanhf(0.5f * {0})",
}
# Each takes the result's array, then the operands and the options, and returns statements. A reshape needs none.
C: dict[str, Callable[..., list[str]]] = {
    **{name: functools.partial(_elementwise, expression) for name, expression in _EXPRESSIONS.items()},
    "matmul": _matmul,
    "mean": _mean,
    "argmax": _argmax,
    "slice": _slice,
    "concat": _concat,
    "pad": _pad,
    "conv": _convolve,
    "max_pool": functools.partial(_pool, "{result} = u + v == 0 || {pixel} > {result} ? {pixel} : {result};"),
    "mean_pool": functools.partial(_pool, "{result} += {pixel} / {count}.0f;"),
}


class Program:
    """Translates graphs to C. They share one list of constants, and the scratch arrays of `state`."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.constants: list[str] = []  # definitions
        self.scratch: list[str] = []  # members of the state's struct
        self._scratch_by_size: dict[int, list[str]] = defaultdict(list)

    def translate(self, graph: Graph, inputs: list[str]) -> tuple[list[str], list[Array]]:
        """Returns the statements, and where the outputs then are. `inputs` are the C names of the graph's inputs."""
        names = [*inputs, *map(self._define, graph.weights + graph.constants)]
        shapes, last_uses = graph.shapes(), _last_uses(graph, len(names))
        free = defaultdict(list, {size: list(arrays) for size, arrays in self._scratch_by_size.items()})
        statements = []
        for number, (operation, operands, options) in enumerate(graph.nodes, len(names)):
            if operation == "reshape":
                names.append(names[operands[0]])
            else:
                size = math.prod(shapes[number])
                names.append(free[size].pop() if free[size] else self._new_scratch(size))
                arrays = [Array(names[index], shapes[index]) for index in (number, *operands)]
                statements += C[operation](*arrays, *options)
            for finished in last_uses[number]:
                free[math.prod(shapes[finished])].append(names[finished])
        return statements, [Array(names[index], shapes[index]) for index in graph.outputs]

    def _define(self, array: np.ndarray) -> str:
        name = f"{self._name}_constant_{len(self.constants)}"
        numbers = [f"{number:.8e}f" for number in array.astype(np.float32).ravel().tolist()]
        lines = ",\n    ".join(", ".join(numbers[start : start + 7]) for start in range(0, len(numbers), 7))
        self.constants.append(f"static const float {name}[{len(numbers)}] = {{\n    {lines}\n}};")
        return name

    def _new_scratch(self, size: int) -> str:
        member = f"scratch_{len(self.scratch)}"
        self.scratch.append(f"float {member}[{size}];")
        self._scratch_by_size[size].append(f"state->{member}")
        return f"state->{member}"


def _last_uses(graph: Graph, first_node: int) -> dict[int, list[int]]:
    """For each node, the results whose scratch arrays are free after it. A reshape shares its operand's array.

    Values numbered below `first_node` are inputs, weights and constants, which are never freed.
    """
    owners, last_user = list(range(first_node)), dict[int, int]()
    for number, node in enumerate(graph.nodes, first_node):
        owners.append(owners[node.operands[0]] if node.operation == "reshape" else number)
        last_user |= {owners[operand]: number for operand in node.operands}
    outputs, freed_after = {owners[output] for output in graph.outputs}, defaultdict(list)
    for result, user in last_user.items():
        if result >= first_node and result not in outputs:
            freed_after[user].append(result)
    return freed_after
