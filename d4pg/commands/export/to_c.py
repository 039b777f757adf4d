"""Writing a graph as one C99 header, and running it through a compiler.

Only numbers, and a name that has been made an identifier, go into the header.
"""

import math
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path
from string import Template

import numpy as np

from d4pg.errors import RunFailed
from d4pg.policy.graph import Graph
from d4pg.policy.operations import Shape

_LONGEST_NAME = 48
_EXPRESSIONS = {
    **{"add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "div": "{0} / {1}"},
    **{"min": "{0} < {1} ? {0} : {1}", "max": "{0} > {1} ? {0} : {1}", "relu": "{0} > 0.0f ? {0} : 0.0f"},
    **{"tanh": "tanhf({0})", "exp": "expf({0})", "log": "logf({0})", "sqrt": "sqrtf({0})", "round": "rintf({0})"},
    "sigmoid": "0.5f + 0.5f * tanhf(0.5f * {0})",
}
_HEADER = Template("""/* A policy written by d4pg. C99, with no heap; link with -lm.
 *
 *   static ${name}_state state;
 *   ${name}_reset(&state);                        at the start of each episode
 *   ${name}_step(&state, observation, action);    at each step, in the simulator's own units
 *$remark/
#ifndef D4PG_${name}_H
#define D4PG_${name}_H

#include <math.h>

#if defined(__GNUC__)
#define D4PG_${name}_UNUSED __attribute__((unused))
#else
#define D4PG_${name}_UNUSED
#endif

enum { ${name}_OBSERVATIONS = $observations, ${name}_ACTIONS = $actions };
$aliases
typedef struct {
    float memory[$memory]; /* the frame stack, the LSTM's state and the last action */
$buffers
} ${name}_state;

$constants
static D4PG_${name}_UNUSED void ${name}_reset(${name}_state *state) {
    for (long i = 0; i < $memory; i++) state->memory[i] = 0.0f;
}

static D4PG_${name}_UNUSED void ${name}_step(${name}_state *state, const float *observation, float *action) {
$body
}

#endif
""")
_DRIVER = Template("""#include <stdio.h>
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
    name = re.sub(r"[^A-Za-z0-9_]", "_", path.stem)[:_LONGEST_NAME]
    return name if re.match(r"[A-Za-z]", name) else f"policy_{name.strip('_')}".rstrip("_")


def header(graph: Graph, name: str, remark: str = "") -> str:
    """`graph` takes an observation and a state, and gives an action and the next state."""
    shapes, arrays = graph.shapes(), graph.weights + graph.constants
    places = ["observation", "state->memory", *(f"{name}_constant_{index}" for index in range(len(arrays)))]
    body, buffers = _statements(graph, shapes, places)
    sizes = [math.prod(shapes[index]) for index in graph.outputs]
    for target, index, size in zip(("action", "state->memory"), graph.outputs, sizes, strict=True):
        body.append(_loops({"i": size}, f"{target}[i] = {places[index]}[i];"))
    upper = f"enum {{ {name.upper()}_OBSERVATIONS = {name}_OBSERVATIONS, {name.upper()}_ACTIONS = {name}_ACTIONS }};\n"
    return _HEADER.substitute(
        name=name,
        remark=f"\n * {remark}\n *" if remark else "",
        observations=graph.inputs["observation"][0],
        actions=sizes[0],
        memory=sizes[1],
        aliases=upper if name.upper() != name else "",
        buffers="\n".join(f"    float scratch_{index}[{size}];" for index, size in enumerate(buffers)),
        constants="".join(_constant(place, array) for place, array in zip(places[2:], arrays, strict=False)),
        body="\n".join(f"    {line}" for line in body),
    )


def _constant(name: str, array: np.ndarray) -> str:
    numbers = [f"{number:.8e}f" for number in array.astype(np.float32).ravel().tolist()]
    lines = (", ".join(numbers[start : start + 7]) for start in range(0, len(numbers), 7))
    return f"static const float {name}[{len(numbers)}] = {{\n    " + ",\n    ".join(lines) + "\n};\n"


def _statements(graph: Graph, shapes: list[Shape], places: list[str]) -> tuple[list[str], list[int]]:
    """Adds each node's place to `places`. Returns the code, and the sizes of the buffers, which are reused."""
    first, last_uses, owners = len(places), dict[int, float](), list(range(len(places)))
    for number, node in enumerate(graph.nodes, first):
        owners.append(owners[node.operands[0]] if node.operation == "reshape" else number)
        last_uses |= {owners[operand]: number for operand in node.operands}
    last_uses |= {owners[output]: math.inf for output in graph.outputs}
    code, buffers, free = [], list[int](), defaultdict[int, list[str]](list)
    for number, (operation, operands, options) in enumerate(graph.nodes, first):
        if operation == "reshape":
            places.append(places[operands[0]])
            continue
        if not free[size := math.prod(shapes[number])]:
            free[size].append(f"state->scratch_{len(buffers)}")
            buffers.append(size)
        places.append(free[size].pop())
        given = [(places[operand], shapes[operand]) for operand in operands]
        code.append(_statement(operation, places[number], shapes[number], given, options))
        for owner in sorted({owners[operand] for operand in operands}):
            if owner >= first and last_uses[owner] == number:
                free[math.prod(shapes[owner])].append(places[owner])
    return code, buffers


def _loops(counts: dict[str, int], body: str) -> str:
    return "".join(f"for (long {name} = 0; {name} < {count}; {name}++) " for name, count in counts.items()) + body


def _at(place: str, shape: Shape, *indices: str) -> str:
    """Indices line up with the shape's last axes, and an axis of one is broadcast."""
    aligned = list(zip(shape, indices[len(indices) - len(shape) :], strict=True))
    terms = [f"({index}) * {math.prod(shape[axis + 1 :])}L" for axis, (size, index) in enumerate(aligned) if size > 1]
    return f"{place}[{' + '.join(terms) or 0}]"


def _statement(operation: str, out: str, shape: Shape, operands: list[tuple[str, Shape]], options: Shape) -> str:
    (x, own), axes = operands[0], {f"i{axis}": size for axis, size in enumerate(shape)}
    rows, width, here = math.prod(own[:-1]), own[-1] if own else 1, _at(out, shape, *axes)
    clear = _loops({"i": math.prod(shape)}, f"{out}[i] = 0.0f; ")
    if operation in _EXPRESSIONS:
        return _loops(
            axes, f"{here} = {_EXPRESSIONS[operation].format(*(_at(*operand, *axes) for operand in operands))};"
        )
    if operation == "matmul":
        return (
            clear
            + "\n    "
            + _loops(
                {"r": rows},
                _accumulate(
                    f"{out}[r * {shape[-1]}L + j]", f"{x}[r * {width}L + {{k}}]", operands[1][0], "0", width, shape[-1]
                ),
            )
        )
    if operation == "mean":
        total = _loops({"k": width}, f"sum += {x}[r * {width}L + k];")
        return _loops({"r": rows}, f"{{ float sum = 0.0f; {total}\n      {out}[r] = sum / {width}.0f; }}")
    if operation == "argmax":
        search = _loops({"k": width}, f"{{ if ({x}[r * {width}L + k] > {x}[r * {width}L + best]) best = k; }}")
        return _loops({"r": rows}, f"{{ long best = 0; {search}\n      {out}[r] = (float)best; }}")
    if operation == "slice":
        return _loops(axes, f"{here} = {_at(x, own, *list(axes)[:-1], f'i{len(shape) - 1} + {options[0]}')};")
    if operation == "concat":
        return "\n    ".join(
            _placed(out, shape, operand, {options[0]: start})
            for operand, start in zip(operands, (0, own[options[0]]), strict=True)
        )
    if operation == "pad":
        return clear + "\n    " + _placed(out, shape, operands[0], {1: options[0], 2: options[2]})
    return _windowed(operation, out, shape, operands, options, clear)


def _accumulate(total: str, value: str, kernel: str, row: str, inputs: int, outputs: int) -> str:
    """Adds a vector times a kernel. The inner loop runs along memory, over four rows to spare loads and stores."""

    def product(k: str) -> str:
        return f"{value.format(k=k)} * {kernel}[({row} + {k}) * {outputs}L + j]"

    fours = " + ".join(product(f"4 * k + {offset}") for offset in range(4))
    parts = [_loops({"k": inputs // 4, "j": outputs}, f"{total} += {fours};")] if inputs >= 4 else []
    parts += [_loops({"j": outputs}, f"{total} += {product(str(k))};") for k in range(inputs // 4 * 4, inputs)]
    return "{\n      " + "\n      ".join(parts) + "\n    }"


def _placed(out: str, shape: Shape, operand: tuple[str, Shape], offsets: dict[int, int]) -> str:
    axes = {f"i{axis}": size for axis, size in enumerate(operand[1])}
    moved = [f"{index} + {offsets.get(axis, 0)}" for axis, index in enumerate(axes)]
    return _loops(axes, f"{_at(out, shape, *moved)} = {_at(*operand, *axes)};")


def _windowed(
    operation: str, out: str, shape: Shape, operands: list[tuple[str, Shape]], options: Shape, clear: str
) -> str:
    (x, own), (height, width, down, across, *dilations) = operands[0], options
    tall, wide = dilations or (1, 1)
    window = {"y": shape[1], "x": shape[2], "u": height, "v": width}
    pixel = f"{x}[((y * {down} + u * {tall}) * {own[2]}L + x * {across} + v * {wide}) * {own[3]}L + {{k}}]"
    here = f"{out}[(y * {shape[2]}L + x) * {shape[3]}L + j]"
    if operation == "conv":
        return (
            clear
            + "\n    "
            + _loops(
                window, _accumulate(here, pixel, operands[1][0], f"(u * {width} + v) * {own[3]}L", own[3], shape[3])
            )
        )
    value = pixel.format(k="j")
    if operation == "max_pool":
        return _loops(window | {"j": shape[3]}, f"{here} = u + v == 0 || {value} > {here} ? {value} : {here};")
    return clear + "\n    " + _loops(window | {"j": shape[3]}, f"{here} += {value} / {height * width}.0f;")


def compiler() -> list[str] | None:
    """The command of this machine's C compiler, if it has one."""
    for words in (shlex.split(os.environ["CC"]),) if os.environ.get("CC") else (["cc"], ["gcc"], ["clang"]):
        if shutil.which(words[0]):
            return words
    return None


def compile_c(folder: Path, *arguments: str) -> None:
    done = subprocess.run(
        [*(compiler() or ()), "-std=c99", *arguments, "-lm"],
        cwd=folder,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        raise RunFailed(f"The C compiler failed, so the export was not kept:\n{done.stderr[-2000:]}")


def run(path: Path, name: str, observations: np.ndarray) -> np.ndarray:
    """[episodes, steps, numbers] of observations to the same of actions."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        shutil.copyfile(path, folder / "policy.h")
        (folder / "main.c").write_text(_DRIVER.substitute(name=name, length=observations.shape[1]))
        observations.astype(np.float32).tofile(folder / "in")
        compile_c(folder, "-O1", "main.c", "-o", "main.exe")
        subprocess.run([folder / "main.exe"], cwd=folder, check=True)
        return np.fromfile(folder / "out", np.float32).reshape(*observations.shape[:2], -1)
