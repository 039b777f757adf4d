"""A network as a list of a few operations: running it in NumPy, making it by tracing, and the layers written in it.

Values are float32 with the batch first, and images are [batch, height, width, channels]. An operation takes its
operands and then its options, which are whole numbers. Each export format has a table like `NUMPY`.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

LAYER_NORM_EPSILON = 1e-5
# A damaged file must not take all the machine's time or memory.
_MOST_NODES = 100_000
_MOST_NUMBERS = 100_000_000  # that one observation's values may hold together
_SELU = (1.6732632423543772, 1.0507009873554805)
_ERFC = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)  # Abramowitz and Stegun, 7.1.26
_ZERO = np.array(0, np.float32)  # NumPy is slower with Python's numbers
_HALF = np.array(0.5, np.float32)

Shape = tuple[int, ...]
T = TypeVar("T")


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
    "relu": lambda x: np.maximum(x, _ZERO),
    "sigmoid": lambda x: _HALF + _HALF * np.tanh(_HALF * x),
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
        return self.run(_TRACING if isinstance(inputs[0], Symbol) else NUMPY, inputs)[0]

    def run(self, table: Mapping[str, Callable[..., T]], inputs: Sequence[T], weights: Sequence[T] = ()) -> list[T]:
        """Every output, computed with `table`'s function for each operation. `weights` replace the stored ones."""
        values: list = [*inputs, *(weights or self.weights), *self.constants]
        for operation, operands, options in self.nodes:
            if options:
                values.append(table[operation](*[values[index] for index in operands], *options))
            elif len(operands) == 2:  # agents run this at every step, and a call with no * is quicker
                values.append(table[operation](values[operands[0]], values[operands[1]]))
            else:
                values.append(table[operation](values[operands[0]]))
        return [values[index] for index in self.outputs]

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


class Symbol(np.lib.mixins.NDArrayOperatorsMixin):
    """A value while a graph is traced. Its shape is for a batch of one.

    It takes arithmetic, `@`, slices of its last axis, the methods below and the functions in `_NUMPY_FUNCTIONS`. So
    code that keeps to those runs on arrays at NumPy's speed, and on symbols to give its graph.
    """

    _serials = itertools.count()

    def __init__(self, shape: Shape, operation: str = "", operands: tuple = (), options: Shape = ()) -> None:
        self.shape = shape
        self.operation = operation
        self.operands = operands
        self.options = options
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

    def argmax(self, axis: Literal[-1], keepdims: Literal[True]) -> "Symbol":
        return apply("argmax", self)

    def repeat(self, counts: np.ndarray, axis: Literal[-1]) -> "Symbol":
        return self @ np.eye(len(counts)).repeat(counts, axis)

    def astype(self, dtype: type[np.float32]) -> "Symbol":
        return self


Operand = Symbol | np.ndarray | float


def apply(operation: str, *arguments: Operand | int) -> Any:
    """One operation on its operands and then its options. It gives an array where no operand is a symbol."""
    count = 2 if operation in (*BINARY, "matmul", "concat", "conv") else 1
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


_TRACING = {name: functools.partial(apply, name) for name in NUMPY}
_NUMPY_FUNCTIONS: dict[Callable[..., Any], Callable[..., Symbol]] = {
    **{function: _TRACING[name] for name, function in NUMPY.items() if isinstance(function, np.ufunc)},
    np.negative: lambda x: x * -1.0,
    np.absolute: lambda x: np.maximum(x, -x),
    np.sinh: lambda x: (np.exp(x) - np.exp(-x)) * 0.5,
    np.equal: lambda x, y: apply("relu", 1.0 - np.abs(x - y)),  # of whole numbers
    np.clip: lambda x, low, high: np.minimum(np.maximum(x, low), high),
    np.concatenate: join,
    np.where: lambda flags, x, y: flags * x + (1.0 - flags) * y,  # exact for flags of 0 and 1, and finite values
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


def leaky_relu(x: Symbol, negative_slope: Operand = 0.2) -> Symbol:
    return apply("relu", x) + apply("min", x, 0.0) * negative_slope


def elu(x: Symbol, alpha: float = 1.0) -> Symbol:
    return apply("relu", x) + (apply("exp", apply("min", x, 0.0)) - 1.0) * alpha


def softplus(x: Symbol) -> Symbol:
    return apply("relu", x) + apply("log", apply("exp", -np.abs(x)) + 1.0)


def gelu(x: Symbol, approximate: bool = False) -> Symbol:
    """x times the normal distribution's CDF. A graph has no erf, so the exact form uses a series, good to 1e-7."""
    if approximate:
        return x * 0.5 * (apply("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1.0)
    size = np.abs(x)
    t = apply("div", 1.0, size * (0.3275911 / math.sqrt(2)) + 1.0)
    series = t * _ERFC[0]
    for coefficient in _ERFC[1:]:
        series = (series + coefficient) * t
    return apply("relu", x) - size * 0.5 * series * apply("exp", x * x * -0.5)


def _softmax(x: Symbol) -> Symbol:
    """Softmax over the last axis. A graph has no reduction by maximum, so a pooling finds the largest logit."""
    *lead, size = x.shape[1:]
    largest = apply("max_pool", apply("reshape", x, math.prod(lead), size, 1), 1, size, 1, 1)
    powers = apply("exp", x - apply("reshape", largest, *lead, 1))
    return powers / (apply("mean", powers) * float(size))


def _hard_sigmoid(x: Symbol) -> Symbol:
    return np.clip(x + 3.0, 0.0, 6.0) / 6.0


ACTIVATIONS: dict[str, Callable[..., Symbol]] = {
    "linear": lambda x: x,
    "relu": lambda x: apply("relu", x),
    "relu6": lambda x: np.clip(x, 0.0, 6.0),
    "leaky_relu": leaky_relu,
    "elu": elu,
    "selu": lambda x: elu(x, _SELU[0]) * _SELU[1],
    "gelu": gelu,
    "silu": lambda x: x * apply("sigmoid", x),
    "mish": lambda x: x * apply("tanh", softplus(x)),
    "tanh": lambda x: apply("tanh", x),
    "sigmoid": lambda x: apply("sigmoid", x),
    "hard_sigmoid": _hard_sigmoid,
    "hard_silu": lambda x: x * _hard_sigmoid(x),
    "softplus": softplus,
    "softsign": lambda x: x / (np.abs(x) + 1.0),
    "softmax": _softmax,
}


def standardise(x: Symbol, epsilon: float, axes: int = 1) -> Symbol:
    """Scales to zero mean and unit variance over the last `axes` axes, as layer normalisation does."""
    if axes > 1:
        flat = apply("reshape", x, *x.shape[1:-axes], math.prod(x.shape[-axes:]))
        return apply("reshape", standardise(flat, epsilon), *x.shape[1:])
    centred = x - apply("mean", x)
    return centred / apply("sqrt", apply("mean", centred * centred) + epsilon)


def flatten(x: Symbol) -> Symbol:
    return apply("reshape", x, math.prod(x.shape[1:]))


def lstm(weights: Sequence[np.ndarray]) -> Graph:
    """One step, from features and memory to memory: the output and the cell state, side by side."""
    size = len(weights[1])

    def step(inputs: dict[str, Symbol], symbols: list[Symbol]) -> list[Symbol]:
        kernel, recurrent_kernel, bias = symbols
        output = inputs["memory"][:, :size]
        cell = inputs["memory"][:, size:]
        gates = inputs["features"] @ kernel + output @ recurrent_kernel + bias
        kinds = ("sigmoid", "sigmoid", "tanh", "sigmoid")
        input_gate, forget_gate, candidate, output_gate = (
            apply(kind, gates[:, index * size : (index + 1) * size]) for index, kind in enumerate(kinds)
        )
        cell = forget_gate * cell + input_gate * candidate
        return [join([output_gate * apply("tanh", cell), cell])]

    return trace(step, {"features": (len(weights[0]),), "memory": (2 * size,)}, weights)
