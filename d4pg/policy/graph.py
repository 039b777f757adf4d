"""The few operations that every graph is made of, in NumPy, and the shape that each gives.

Values are float32 with the batch first, and images are [batch, height, width, channels]. An operation takes its
operands and then its options, which are whole numbers. Each export format has a table like this one.

A network as a list of operations, and making one by running a function on symbols.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

Shape = tuple[int, ...]


def _windows(images: np.ndarray, height: int, width: int, down: int, across: int) -> np.ndarray:
    """A view of [batch, rows, columns, channels, height, width]: each window, at these strides."""
    return np.lib.stride_tricks.sliding_window_view(images, (height, width), (1, 2))[:, ::down, ::across]


def _convolve(images: np.ndarray, kernel: np.ndarray, height: int, width: int, *moves: int) -> np.ndarray:
    down, across, tall, wide = moves  # the strides, and the dilations
    windows = _windows(images, (height - 1) * tall + 1, (width - 1) * wide + 1, down, across)[..., ::tall, ::wide]
    filters = kernel.shape[-1]
    flat = windows.transpose(0, 1, 2, 4, 5, 3).reshape(-1, kernel.size // filters) @ kernel.reshape(-1, filters)
    return flat.reshape(*windows.shape[:3], filters)


BINARY: dict[str, Callable[..., np.ndarray]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide},
    **{"min": np.minimum, "max": np.maximum},
}
UNARY: dict[str, Callable[..., np.ndarray]] = {
    **{"tanh": np.tanh, "exp": np.exp, "log": np.log, "sqrt": np.sqrt, "round": np.rint},
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 0.5 + 0.5 * np.tanh(0.5 * x),
}
NUMPY: dict[str, Callable[..., np.ndarray]] = {
    **BINARY,
    **UNARY,
    "matmul": np.matmul,
    # These three work on the last axis, and keep it. NumPy's mean() takes several times as long as a sum.
    "mean": lambda x: np.add.reduce(x, -1, keepdims=True) / x.shape[-1],
    "argmax": lambda x: x.argmax(-1, keepdims=True).astype(np.float32),
    "slice": lambda x, start, stop: x[..., start:stop],
    "concat": lambda x, y, axis: np.concatenate([x, y], axis),
    "reshape": lambda x, *shape: x.reshape(len(x), *shape),
    "pad": lambda x, top, bottom, left, right: np.pad(x, [(0, 0), (top, bottom), (left, right), (0, 0)]),
    "conv": _convolve,
    "max_pool": lambda x, *window: _windows(x, *window).max((-2, -1)),
    "mean_pool": lambda x, *window: _windows(x, *window).mean((-2, -1)),
}


def shape_of(operation: str, shapes: Sequence[Shape], options: Shape) -> Shape:
    """The result's shape.

    Raises ValueError if the operands and options do not fit. It makes no array, so it is safe on any file.
    """
    match operation, shapes, options:
        case name, [x, y], () if name in BINARY:
            return np.broadcast_shapes(x, y)
        case name, [x], () if name in UNARY:
            return x
        case "matmul", [(*lead, size), (inputs, outputs)], () if lead and size == inputs:
            return (*lead, outputs)
        case "mean" | "argmax", [(*lead, _)], () if lead:
            return (*lead, 1)
        case "slice", [(*lead, size)], (start, stop) if lead and start < stop <= size:
            return (*lead, stop - start)
        case "concat", [x, y], (axis,) if 0 < axis < len(x) == len(y):
            if x[:axis] + x[axis + 1 :] == y[:axis] + y[axis + 1 :]:
                return (*x[:axis], x[axis] + y[axis], *x[axis + 1 :])
        case "reshape", [(batch, *rest)], _ if math.prod(rest) == math.prod(options):
            return (batch, *options)
        case "pad", [(batch, rows, columns, channels)], (top, bottom, left, right):
            return batch, top + rows + bottom, left + columns + right, channels
        case "conv", [x, (*kernel, filters)], (height, width, down, across, tall, wide) if len(x) == 4:
            if min(options) > 0 and math.prod(kernel) == height * width * x[3]:
                return (*_swept(x, (height - 1) * tall + 1, (width - 1) * wide + 1, down, across), filters)
        case "max_pool" | "mean_pool", [x], (height, width, down, across) if len(x) == 4 and min(options) > 0:
            return (*_swept(x, height, width, down, across), x[3])
    raise ValueError(f"{operation!r:.20} does not take {shapes} and {options!r:.60}")


def _swept(shape: Shape, height: int, width: int, down: int, across: int) -> Shape:
    """The batch, and the rows and columns of the windows that fit in an image at these strides."""
    if height > shape[1] or width > shape[2]:
        raise ValueError("a window is larger than its image")
    return shape[0], (shape[1] - height) // down + 1, (shape[2] - width) // across + 1


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


_MOST_NODES = 100_000
_MOST_NUMBERS = 100_000_000  # that one observation's values may hold together

T = TypeVar("T")


class Node(NamedTuple):
    operation: str
    operands: tuple[int, ...]
    options: Shape = ()


@dataclass(frozen=True)
class Graph:
    """Values are numbered in the order of these fields: inputs, weights, constants, and then each node's result."""

    inputs: dict[str, Shape]  # without the batch
    weights: tuple[np.ndarray, ...]  # as Keras holds them, and in its order
    constants: tuple[np.ndarray, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]

    def __call__(self, *inputs: Any) -> Any:
        """The first output: an array for arrays, or a symbol of the graph that is being traced for symbols."""
        return self.on(*inputs) if isinstance(inputs[0], Symbol) else self.run(NUMPY, inputs)[0]

    def run(self, table: Mapping[str, Callable[..., T]], inputs: Sequence[T], weights: Sequence[T] = ()) -> list[T]:
        """Every output, computed with `table`'s function for each operation. `weights` replace the stored ones."""
        values: list = [*inputs, *(weights or self.weights), *self.constants]
        for operation, operands, options in self.nodes:
            values.append(table[operation](*map(values.__getitem__, operands), *options))
        return [values[index] for index in self.outputs]

    def on(self, *inputs: "Symbol") -> "Symbol":
        """The first output, as part of a graph that is being traced."""
        return self.run({name: functools.partial(apply, name) for name in NUMPY}, inputs)[0]

    def with_weights(self, weights: Sequence[np.ndarray]) -> "Graph":
        return Graph(self.inputs, tuple(weights), self.constants, self.nodes, self.outputs)

    def shapes(self) -> list[Shape]:
        """Every value's shape, for a batch of one. Raises ValueError if the graph is unsound or too large."""
        if len(self.nodes) > _MOST_NODES:
            raise ValueError(f"it has over {_MOST_NODES:,} operations")
        shapes = [(1, *shape) for shape in self.inputs.values()] + [a.shape for a in self.weights + self.constants]
        numbers = 0
        for operation, operands, options in self.nodes:
            shapes.append(shape_of(operation, [shapes[index] for index in operands], options))
            patches = math.prod(shapes[-1][:3] + shapes[operands[1]][:-1]) if operation == "conv" else 0
            numbers += math.prod(shapes[-1]) + patches
        if numbers > _MOST_NUMBERS:
            raise ValueError(f"one step of it takes over {_MOST_NUMBERS:,} numbers")
        return shapes

    def output_shape(self) -> Shape:
        """The first output's shape, without the batch axis."""
        return self.shapes()[self.outputs[0]][1:]


class Symbol:
    """A value while a graph is traced. Its shape is for a batch of one.

    It takes arithmetic, `@`, slices of its last axis, and the NumPy functions in `_NUMPY_FUNCTIONS`. So code that keeps
    to those runs on arrays at NumPy's speed, and on symbols to give its graph.
    """

    _serials = itertools.count()

    def __init__(self, shape: Shape, operation: str = "", operands: tuple = (), options: Shape = ()) -> None:
        self.shape, self.operation, self.operands, self.options = shape, operation, operands, options
        self.serial = next(self._serials)

    def __array_ufunc__(self, function: np.ufunc, method: str, *operands: "Operand") -> "Symbol":
        return self.__array_function__(function, (), operands, {}) if method == "__call__" else NotImplemented

    def __array_function__(self, function: Callable[..., Any], types: tuple, args: tuple, kwargs: dict) -> "Symbol":
        return _NUMPY_FUNCTIONS[function](*args, **kwargs) if function in _NUMPY_FUNCTIONS else NotImplemented

    def __getitem__(self, index: tuple[Any, slice]) -> "Symbol":
        """`[..., start:stop]`, or `[:, start:stop]` for two axes."""
        lead, last = index
        start, stop, stride = last.indices(self.shape[-1])
        if stride != 1 or not (lead is Ellipsis or (lead == slice(None) and len(self.shape) == 2)):
            raise TypeError(f"a graph can slice only the last axis, not by {index}")
        return self if stop - start == self.shape[-1] else apply("slice", self, start, stop)

    def __add__(self, other: "Operand") -> "Symbol":
        return apply("add", self, other)

    def __sub__(self, other: "Operand") -> "Symbol":
        return apply("sub", self, other)

    def __rsub__(self, other: "Operand") -> "Symbol":
        return apply("sub", other, self)

    def __mul__(self, other: "Operand") -> "Symbol":
        return apply("mul", self, other)

    def __truediv__(self, other: "Operand") -> "Symbol":
        return apply("div", self, other)

    def __matmul__(self, other: "Operand") -> "Symbol":
        return apply("matmul", self, other)

    __radd__, __rmul__ = __add__, __mul__


Operand = Symbol | np.ndarray | float


def apply(operation: str, *arguments: Operand | int) -> Any:
    """One operation on its operands and then its options. It gives an array where no operand is a symbol."""
    count = 2 if operation in ("add", "sub", "mul", "div", "min", "max", "matmul", "concat", "conv") else 1
    operands = tuple(x if isinstance(x, Symbol) else np.asarray(x, np.float32) for x in arguments[:count])
    options = tuple(int(option) for option in arguments[count:])  # type: ignore[arg-type]
    if not any(isinstance(operand, Symbol) for operand in operands):
        return NUMPY[operation](*operands, *options)
    if operation == "reshape" and operands[0].shape[1:] == options:
        return operands[0]
    return Symbol(shape_of(operation, [operand.shape for operand in operands], options), operation, operands, options)


def join(parts: Sequence[Symbol], axis: int = -1) -> Symbol:
    """Concatenates."""
    return functools.reduce(lambda x, y: apply("concat", x, y, axis % len(x.shape)), parts)


def clip(values: Symbol, low: Operand, high: Operand) -> Symbol:
    return apply("min", apply("max", values, low), high)


def _where(flags: Symbol, chosen: Operand, otherwise: Operand) -> Symbol:
    """`np.where` as arithmetic. It is exact for flags of 0 and 1, and finite values."""
    return flags * chosen + (1.0 - flags) * otherwise


_NUMPY_FUNCTIONS: dict[Callable[..., Any], Callable[..., Symbol]] = {
    **{function: functools.partial(apply, name) for name, function in NUMPY.items() if isinstance(function, np.ufunc)},
    np.absolute: lambda x: apply("max", x, x * -1.0),
    np.sinh: lambda x: (apply("exp", x) - apply("exp", x * -1.0)) * 0.5,
    np.clip: clip,
    np.concatenate: join,
    np.where: _where,
}


def trace(
    function: Callable[[dict[str, Symbol], list[Symbol]], Sequence[Symbol]],
    inputs: Mapping[str, Shape],
    weights: Sequence[np.ndarray] = (),
) -> Graph:
    """The graph of the operations that `function` performs.

    Args:
        function: Takes the inputs' symbols by name and the weights' symbols, and returns the outputs' symbols.
        inputs: The shape of each, without the batch.
        weights: Arrays that can later be replaced. Any other array that `function` uses becomes a constant.
    """
    named = {name: Symbol((1, *shape)) for name, shape in inputs.items()}
    weight_symbols = [Symbol(weight.shape) for weight in weights]
    outputs = function(named, weight_symbols)
    needed: dict[int, Symbol] = {}
    waiting = list(outputs)
    while waiting:
        if (symbol := waiting.pop()).operation and symbol.serial not in needed:
            needed[symbol.serial] = symbol
            waiting += [operand for operand in symbol.operands if isinstance(operand, Symbol)]
    steps = [needed[serial] for serial in sorted(needed)]
    constants = {id(x): x for step in steps for x in step.operands if not isinstance(x, Symbol)}
    values = [*named.values(), *weight_symbols, *constants.values(), *steps]
    numbers = {id(value): number for number, value in enumerate(values)}
    nodes = [Node(step.operation, tuple(numbers[id(x)] for x in step.operands), step.options) for step in steps]
    ends = tuple(numbers[id(output)] for output in outputs)
    return Graph(dict(inputs), tuple(weights), tuple(constants.values()), tuple(nodes), ends)
