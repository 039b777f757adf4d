"""A policy as C: its flash and RAM on a Cortex-M4, and its time for one observation beside ONNX Runtime's.

python -m utils.benchmarks export_speed [POLICY]
"""

import ctypes
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np
import onnxruntime

import d4pg

REPEATS, ROUNDS = 2000, 9
CORTEX_M4 = ["arm-none-eabi-gcc", "-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16", "-Os"]
CALLER = """#include "law.h"
static law_state state;
void act(const float *observation, float *action, int count) { while (count--) law_step(&state, observation, action); }
"""


def measure(policy: str, folder: Path) -> None:
    d4pg.export(policy, "c", folder / "law.h")
    (folder / "caller.c").write_text(CALLER)
    subprocess.run([*CORTEX_M4, "-fstack-usage", "-c", "caller.c"], cwd=folder, check=True)
    sizes = subprocess.check_output(["arm-none-eabi-size", "caller.o"], cwd=folder, text=True)
    text, data, bss = map(int, sizes.splitlines()[1].split()[:3])
    stack = sum(int(line.split()[-2]) for line in (folder / "caller.su").read_text().splitlines())
    print(f"Cortex-M4: {text + data:,} bytes of flash, {data + bss:,} of static RAM, at most {stack:,} of stack")

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    runner = onnxruntime.InferenceSession(d4pg.export(policy, "onnx", folder / "law.onnx"), options)
    observation, action = np.full((1, runner.get_inputs()[0].shape[1]), 0.1, np.float32), np.zeros(10_000, np.float32)
    calls = {"ONNX Runtime": lambda: runner.run(None, {"observations": observation})}
    pointers = [array.ctypes.data_as(ctypes.c_void_p) for array in (observation, action)]
    for index, flags in enumerate(("-O2", "-O3 -march=native")):
        command = ["cc", *flags.split(), "-shared", "-fPIC", "caller.c", "-lm", "-o", f"{index}.so"]
        subprocess.run(command, cwd=folder, check=True)
        act = ctypes.CDLL(str(folder / f"{index}.so")).act
        calls[f"C, {flags}"] = lambda act=act: act(*pointers, 1)  # type: ignore[misc]
    rounds = [{name: timeit.timeit(call, number=REPEATS) for name, call in calls.items()} for _ in range(ROUNDS)]
    for name in calls:
        print(f"{name}: {1e6 * statistics.median(own[name] for own in rounds) / REPEATS:.1f} µs, called from Python")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure(sys.argv[1] if sys.argv[1:] else "data/pretrained/Pendulum-v1.npz", Path(scratch))
