"""`d4pg export`: writing a policy for deployment, and proving that it is the same policy."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from d4pg.acting.policy import StoredPolicy
from d4pg.errors import Refusal, RunFailed, require
from d4pg.learning import startup
from d4pg.results.graph import inputs_of

_TRIALS = 256
# Of the action range. Rounding in float32 usually stays far below it, and a wrong graph is far above.
_TOLERANCE = 1e-4


def export(policy: str | Path, kind: str, output: Path) -> None:
    stored = StoredPolicy.read(policy)
    if os.path.lexists(output) and not (kind == "savedmodel" and output.is_dir() and not any(output.iterdir())):
        raise Refusal(f"{output} already exists. Remove it, or give another --output.")
    write, load = _format(kind)
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=".d4pg-") as folder:
        draft = Path(folder, "model")
        with startup.standard_error_held():
            write(stored, draft)
            error = _difference(stored, load(draft))
        if not error <= _TOLERANCE:
            raise RunFailed(
                f"The export differs from the policy by {error:.2g} of the action range, so it was not kept."
            )
        draft.replace(output)
    shapes = ", ".join(f"{name} {['batch', *shape]}".replace("'", "") for name, shape in inputs_of(stored).items())
    print(f"Wrote {output}. It takes float32 {shapes}.")
    print(f"Loaded back, it agrees with the policy within {error:.1g} of the action range on {_TRIALS} inputs.")


def _format(kind: str) -> tuple[Callable[[StoredPolicy, Path], None], Callable[[Path], Any]]:
    for module in {"onnx": ("onnx", "onnxruntime"), "litert": ("ai_edge_litert",)}.get(kind, ()):
        require(module, f"Exporting to {kind}", "export")
    if kind == "onnx":
        from d4pg.results import to_onnx

        return to_onnx.write, to_onnx.load
    startup.start(threads=1, use_gpu=False)
    from d4pg.results import to_tensorflow

    if kind == "litert":
        return to_tensorflow.write_litert, to_tensorflow.load_litert
    return to_tensorflow.write_savedmodel, to_tensorflow.load_savedmodel


def _difference(stored: StoredPolicy, run: Callable[..., dict[str, np.ndarray]]) -> float:
    """The largest, on observations like those of training."""
    network, actions, rng = stored.network, stored.task.actions(), np.random.default_rng(0)
    shapes, (mean, scale, _) = inputs_of(stored), network.normaliser
    size = (_TRIALS, *shapes["observations"])
    if stored.task.observer().is_image:
        observations = rng.integers(256, size=size).astype(np.float32)
    else:
        observations = (mean + rng.standard_normal(size) / np.where(scale > 0, scale, 1)).astype(np.float32)
    memory = rng.uniform(-1, 1, network.blank_memory(_TRIALS).shape).astype(np.float32)
    got = run(observations=observations, **({"memory": memory} if network.lstm else {}))
    features, memory = network.features(observations, memory)
    outputs = network.outputs(features)
    if actions.discrete:  # by how much the chosen action falls short, so that a tie may go either way
        errors = outputs.max(-1) - outputs[np.arange(_TRIALS), got["actions"] - actions.space["start"]]
    else:
        wanted = np.reshape(actions.to_simulator(network.greedy(outputs)), (_TRIALS, -1))
        rounding = np.spacing(np.abs(wanted).astype(np.float32))
        gaps = np.abs(got["actions"].reshape(wanted.shape) - wanted)
        errors = np.where(gaps <= rounding, 0, gaps) / np.where(actions.half_range > 0, 2 * actions.half_range, 1)
    return float(np.max([errors.max(), np.abs(got["next_memory"] - memory).max() if network.lstm else 0]))
