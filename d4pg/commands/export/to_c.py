"""Writing a control law as one C99 header, and running it through a compiler.

Each operation of a graph becomes statements on flat arrays of floats, for a batch of one.
"""

import functools
import itertools
import math
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import textwrap
from collections import defaultdict
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from string import Template
from typing import NamedTuple

import numpy as np

from d4pg.commands.export.model import ExportedLaw, Signal, escaped
from d4pg.errors import Refusal, RunFailed
from d4pg.policy.graph import Graph, Shape

_LONGEST_NAME = 48
_LONGEST_LIST = 64  # of alike signals, such as pixels, that get a line each
# What could end or nest a comment, join lines, or start a trigraph; and all that is not printable ASCII.
_UNSAFE_IN_A_COMMENT = r"[^ -~]|[*?\\]"
_TEST_PROGRAM = Template("""#include <stdio.h>
#include "policy.h"
int main(void) {
    static ${name}_state state;
    static float observation[${name}_OBSERVATIONS], action[${name}_ACTIONS];
    FILE *in = fopen("in", "rb"), *out = fopen("out", "wb");
    for (long step = 0; fread(observation, sizeof observation, 1, in) == 1; step++) {
        if (step % $length == 0) ${name}_reset(&state);
        ${name}_step(&state, observation, action);
        fwrite(action, sizeof action, 1, out);
    }
    return fclose(out);
}
""")


def identifier(path: Path) -> str:
    """The prefix of an export's C names, from its file's name."""
    name = re.sub(r"[^A-Za-z0-9_]", "_", path.stem)[:_LONGEST_NAME]
    return name if re.match(r"[A-Za-z]", name) else f"policy_{name.strip('_')}".rstrip("_")


def header(law: ExportedLaw, name: str) -> str:
    """The text of the header. `name` is a C identifier, with which all its names begin."""
    program = Program(name)
    actions = {"i": len(law.outputs)}
    step, (action, memory) = program.translate(law.step_graph(), ["observation", "state->memory"])
    step.append(_loops(actions, f"action[i] = state->held[i] = {action.name}[i];"))
    step.append(_loops({"i": memory.size}, f"state->memory[i] = {memory.name}[i];"))
    take_over, (held, memory) = program.translate(law.take_over_graph(), ["action"])
    take_over.append(_loops({"i": memory.size}, f"state->memory[i] = {memory.name}[i];"))
    take_over.append(_loops(actions, f"state->held[i] = {held.name}[i];"))
    return Template(source_file("header.h.in")).substitute(
        name=name,
        description="\n".join(f" * {line}".rstrip() for line in _comment(law)),
        definitions="\n".join(_definitions(prefix, law) for prefix in dict.fromkeys([name, name.upper()])),
        observations=len(law.inputs),
        actions=len(law.outputs),
        memory=memory.size,
        scratch="\n    ".join(program.scratch),
        constants="\n".join(program.constants),
        mask_checks="\n    ".join(map(_mask_check, law.masks)),
        take_over="\n    ".join(take_over),
        step="\n    ".join(step),
    )


def source_file(name: str) -> str:
    """The text of one of the C files in this package."""
    return resources.files(__package__).joinpath(name).read_text()


def _comment(law: ExportedLaw) -> list[str]:
    lines = textwrap.wrap(" ".join([*law.usage(), "All numbers are in the simulator's units."]), 115)
    for array, signals in (("observation", law.inputs), ("action", law.outputs)):
        lines += ["", *_signal_lines(array, signals)]
    return [escaped(line, _UNSAFE_IN_A_COMMENT) for line in lines]


def _signal_lines(array: str, signals: list[Signal]) -> list[str]:
    """A line of the header's comment for each signal, or one for a long run of alike ones."""
    lines = []
    start = 0
    for (_, ranges), group in itertools.groupby(signals, lambda x: (x.name.rstrip("0123456789"), x.ranges())):
        names = [signal.name for signal in group]
        if len(names) > _LONGEST_LIST:
            lines.append(f"{array}[{start}] to [{start + len(names) - 1}]  {names[0]} to {names[-1]}: {ranges}")
        else:
            lines += [f"{array}[{index}]  {name}: {ranges}" for index, name in enumerate(names, start)]
        start += len(names)
    return lines


def _definitions(prefix: str, law: ExportedLaw) -> str:
    lines = [
        f"enum {{ {prefix}_OBSERVATIONS = {len(law.inputs)}, {prefix}_ACTIONS = {len(law.outputs)} }};",
        f"enum {{ {prefix}_OK = 0, {prefix}_BAD_INPUT = 1 }};",
    ]
    if law.task.period:
        lines.append(f"#define {prefix}_PERIOD_SECONDS {law.task.period!r}")
    return "\n".join(lines)


def _mask_check(columns: slice) -> str:
    """A mask that allows no option of a choice is a bad input."""
    search = _loops({"i": columns.stop - columns.start}, f"any |= observation[{columns.start} + i] != 0.0f;")
    return f"{{ int any = 0; {search}\n      is_usable &= any; }}"


def compiler() -> list[str] | None:
    """The command of this machine's C compiler, if it has one."""
    try:
        given = shlex.split(os.environ.get("CC", ""))
    except ValueError as error:
        raise Refusal(f"The environment variable CC is not a command ({error}). Correct it, or unset it.") from None
    for words in [given] if given else [["cc"], ["gcc"], ["clang"]]:
        if shutil.which(words[0]):
            return words
    return None


def compile_c(folder: Path, *arguments: str) -> None:
    """Runs the compiler in `folder`, as C99 and with the maths library."""
    command = [*(compiler() or ()), "-std=c99", *arguments, "-lm"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RunFailed(f"The C compiler failed, so the export was not kept:\n{done.stderr[-2000:]}")


def run(path: Path, name: str, observations: np.ndarray) -> np.ndarray:
    """Compiles a header, and returns its actions for `observations`. Both are [episodes, steps, numbers]."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        shutil.copyfile(path, folder / "policy.h")
        (folder / "main.c").write_text(_TEST_PROGRAM.substitute(name=name, length=observations.shape[1]))
        observations.astype(np.float32).tofile(folder / "in")
        compile_c(folder, "-O1", "main.c", "-o", "main.exe")
        subprocess.run([folder / "main.exe"], cwd=folder, check=True)
        return np.fromfile(folder / "out", np.float32).reshape(*observations.shape[:2], -1)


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


def _loops(counts: dict[str, int], body: str) -> str:
    """Nested loops around one statement, outermost first."""
    return "".join(f"for (long {name} = 0; {name} < {count}; {name}++) " for name, count in counts.items()) + body


def _elementwise(expression: str, out: Array, *operands: Array) -> list[str]:
    value = expression.format(*(operand.at(*out.axes) for operand in operands))
    return [_loops(out.axes, f"{out.at(*out.axes)} = {value};")]


def _zeroed(out: Array) -> str:
    return _loops({"i": out.size}, f"{out.name}[i] = 0.0f;")


def _copied_into(out: Array, x: Array, offsets: dict[int, int]) -> str:
    """`offsets` says, for some axes, where in `out` the copy starts."""
    moved = [f"{index} + {offsets.get(axis, 0)}" for axis, index in enumerate(x.axes)]
    return _loops(x.axes, f"{out.at(*moved)} = {x.at(*x.axes)};")


def _add_product(total: str, element: str, kernel: Array, first_row: str, rows: int) -> str:
    """Adds a vector times `rows` rows of a kernel to `total`, in which j is the column. `element` has {k} for the row.

    The inner loop runs along memory, and takes four rows at a time to spare loads and stores.
    """
    columns = kernel.shape[-1]

    def product(k: str) -> str:
        return f"{element.format(k=k)} * {kernel.name}[({first_row} + {k}) * {columns}L + j]"

    four_rows = " + ".join(product(f"4 * k + {offset}") for offset in range(4))
    parts = [_loops({"k": rows // 4, "j": columns}, f"{total} += {four_rows};")] if rows >= 4 else []
    parts += [_loops({"j": columns}, f"{total} += {product(str(k))};") for k in range(rows // 4 * 4, rows)]
    return "{\n        " + "\n        ".join(parts) + "\n    }"


def _matmul(out: Array, x: Array, kernel: Array) -> list[str]:
    width, columns = kernel.shape
    body = _add_product(f"{out.name}[r * {columns}L + j]", f"{x.name}[r * {width}L + {{k}}]", kernel, "0", width)
    return [_zeroed(out), _loops({"r": x.size // width}, body)]


def _mean(out: Array, x: Array) -> list[str]:
    width = x.shape[-1]
    total = _loops({"k": width}, f"sum += {x.name}[r * {width}L + k];")
    return [_loops({"r": out.size}, f"{{ float sum = 0.0f; {total}\n      {out.name}[r] = sum / {width}.0f; }}")]


def _argmax(out: Array, x: Array) -> list[str]:
    width = x.shape[-1]
    search = _loops({"k": width}, f"{{ if ({x.name}[r * {width}L + k] > {x.name}[r * {width}L + best]) best = k; }}")
    return [_loops({"r": out.size}, f"{{ long best = 0; {search}\n      {out.name}[r] = (float)best; }}")]


def _slice(out: Array, x: Array, start: int, stop: int) -> list[str]:
    *leading, last = out.axes
    return [_loops(out.axes, f"{out.at(*out.axes)} = {x.at(*leading, f'{last} + {start}')};")]


def _concat(out: Array, x: Array, y: Array, axis: int) -> list[str]:
    return [_copied_into(out, x, {}), _copied_into(out, y, {axis: x.shape[axis]})]


def _pad(out: Array, x: Array, top: int, bottom: int, left: int, right: int) -> list[str]:
    return [_zeroed(out), _copied_into(out, x, {1: top, 2: left})]


def _window(out: Array, height: int, width: int) -> dict[str, int]:
    """Loops over each pixel (y, x) of the result, and each place (u, v) in its window."""
    return {"y": out.shape[1], "x": out.shape[2], "u": height, "v": width}


def _convolve(out: Array, images: Array, kernel: Array, height: int, width: int, *moves: int) -> list[str]:
    down, across, row_dilation, column_dilation = moves
    channels = images.shape[3]
    pixel = images.at("0", f"y * {down} + u * {row_dilation}", f"x * {across} + v * {column_dilation}", "{k}")
    body = _add_product(out.at("0", "y", "x", "j"), pixel, kernel, f"(u * {width} + v) * {channels}L", channels)
    return [_zeroed(out), _loops(_window(out, height, width), body)]


def _pool(update: str, out: Array, images: Array, height: int, width: int, down: int, across: int) -> list[str]:
    pixel = images.at("0", f"y * {down} + u", f"x * {across} + v", "j")
    body = update.format(result=out.at("0", "y", "x", "j"), pixel=pixel, count=height * width)
    return [_zeroed(out), _loops(_window(out, height, width) | {"j": out.shape[3]}, body)]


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
        shapes = graph.shapes()
        last_uses = _last_uses(graph, len(names))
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
    owners = list(range(first_node))
    last_user: dict[int, int] = {}
    for number, node in enumerate(graph.nodes, first_node):
        owners.append(owners[node.operands[0]] if node.operation == "reshape" else number)
        last_user |= {owners[operand]: number for operand in node.operands}
    outputs = {owners[output] for output in graph.outputs}
    freed_after = defaultdict(list)
    for result, user in last_user.items():
        if result >= first_node and result not in outputs:
            freed_after[user].append(result)
    return freed_after
