"""`d4pg export`: writing a policy for deployment, and checking that it acts as the policy does."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from d4pg.commands.export import to_c
from d4pg.commands.export.comparison import Agreement, Comparison
from d4pg.commands.export.description import Description
from d4pg.commands.export.model import Model, Runner
from d4pg.console import notice
from d4pg.errors import Refusal, RunFailed, require
from d4pg.files import user_path
from d4pg.networks import startup
from d4pg.policy.stored import StoredPolicy

FORMATS = ("savedmodel", "litert", "onnx", "keras", "c", "fmu")
# A share of the action range. Rounding in float32 usually stays far below it, and a wrong graph is far above.
_TOLERANCE = 1e-4
_NEEDS = {"onnx": ("onnx", "onnxruntime"), "litert": ("ai_edge_litert",), "fmu": ("fmpy",)}


def export(policy: str | os.PathLike[str], format: str, output: str | os.PathLike[str]) -> Path:
    """Writes a policy's whole control law for deployment, and keeps it only if it then acts as the policy does.

    Args:
        policy: A policy file, or a run's folder for its best policy.
        format: "c", "fmu", "keras", "onnx", "litert" or "savedmodel".
        output: A path that does not exist yet. For "c" and "fmu", its stem begins the C names.

    Returns:
        The path of the export.
    """
    stored, kind, path = StoredPolicy.read(policy), str(format).strip().lower(), user_path(output)
    _refuse_unfit(kind, path)
    description = Description.of(stored)
    comparison = Comparison(stored, description)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".d4pg-") as folder:
        draft = Path(folder, f"model.{kind}").resolve()
        if kind in ("c", "fmu"):
            actions = _write_compiled(stored, description, kind, draft, to_c.identifier(path), comparison.observations)
            takes = f"{len(description.inputs)} input(s) to {len(description.outputs)} action(s)"
        else:
            model, (write, load) = Model(stored), backend(kind)
            with startup.standard_error_held():
                write(model, draft)
                actions = comparison.run_model(model, load(draft))
            shapes = (f"{name} [batch, {', '.join(map(str, shape))}]" for name, shape in model.inputs.items())
            takes = f"float32 {', '.join(shapes)}"
        agreement = None if actions is None else comparison.agreement(actions)
        if agreement and not agreement.error <= _TOLERANCE:
            raise RunFailed(
                f"The export differs from the policy by {agreement.error:.2g} of the action range, so it was not kept."
            )
        draft.replace(path)
    print(f"Wrote {path}. It takes {takes}.", *description.usage)
    _report(kind, description, agreement)
    return path


def _report(kind: str, description: Description, agreement: Agreement | None) -> None:
    """Prints how the export was checked, and what its user must know before installing it."""
    if agreement:
        error, steps = agreement
        print(f"Loaded back, it agrees with the policy within {error:.1g} of the action range on {steps} steps.")
    else:
        notice("There is no C compiler here, so the header has not been run and compared with the policy.")
    if constant := [signal.name for signal in description.inputs if signal.trained_low == signal.trained_high]:
        names = ", ".join(map(repr, constant))
        notice(f"The policy never learnt to respond to these inputs, which were constant in training: {names:.300}")
    if kind == "fmu" and description.period is None:
        notice("The simulator gave no dt. Set the FMU's `period`, or it will act at every communication step.")


def _refuse_unfit(kind: str, path: Path) -> None:
    """Refuses a format or a path that cannot be written here, before any work is done."""
    if kind not in FORMATS:
        raise Refusal(f"The format must be one of {', '.join(FORMATS)}, not {kind!r:.40}.")
    if os.path.lexists(path) and not (kind == "savedmodel" and path.is_dir() and not any(path.iterdir())):
        raise Refusal(f"{path} already exists. Remove it, or give another --output.")
    if kind == "keras" and path.suffix != ".keras":
        raise Refusal(
            f"Keras opens only a file that ends in .keras, and {path.name!r} does not. Give another --output."
        )
    if kind == "fmu" and not to_c.compiler():
        raise Refusal("An FMU holds a binary, and there is no C compiler here. Install gcc or clang, or set CC.")
    for module in _NEEDS.get(kind, ()):
        require(module, f"Exporting to {kind}", "export")


def _write_compiled(
    stored: StoredPolicy, description: Description, kind: str, draft: Path, name: str, observations: np.ndarray
) -> np.ndarray | None:
    """Writes a header or an FMU. Returns its actions for `observations`, or None if there is no compiler."""
    if kind == "c":
        draft.write_text(to_c.header(stored, description, name))
        return to_c.run(draft, name, observations) if to_c.compiler() else None
    from d4pg.commands.export import to_fmu

    to_fmu.write(stored, description, name, draft)
    return to_fmu.run(draft, observations)


def backend(kind: str) -> tuple[Callable[[Model, Path], None], Callable[[Path], Runner]]:
    """The functions that write and load "onnx", "keras", "litert" or "savedmodel". Only ONNX needs no TensorFlow."""
    if kind == "onnx":
        from d4pg.commands.export import to_onnx

        return to_onnx.write, to_onnx.load
    startup.start(threads=1, device="aside")
    from d4pg.commands.export import to_keras, to_tensorflow

    return {
        "keras": (to_keras.write, to_keras.load),
        "litert": (to_tensorflow.write_litert, to_tensorflow.load_litert),
        "savedmodel": (to_tensorflow.write_savedmodel, to_tensorflow.load_savedmodel),
    }[kind]
