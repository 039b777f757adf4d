"""`d4pg export`: writing a policy for deployment, and checking that it acts as the policy does."""

import math
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from d4pg.commands.export import to_c
from d4pg.commands.export.model import ExportedLaw, Runner, Signal, TensorModel
from d4pg.console import notice
from d4pg.errors import Refusal, RunFailed, require
from d4pg.files import user_path
from d4pg.networks import startup
from d4pg.policy.graph import NUMPY
from d4pg.policy.stored import StoredPolicy

FORMATS = ("savedmodel", "litert", "onnx", "keras", "c", "fmu")
# A share of the action range. Rounding in float32 usually stays far below it, and a wrong graph is far above.
_TOLERANCE = 1e-4
_NEEDS = {"onnx": ("onnx", "onnxruntime"), "litert": ("ai_edge_litert",), "fmu": ("fmpy",)}
_EPISODES = 32
_STEPS = (8, 64)  # the fewest and the most in an episode
_ROUNDING = 1e-5  # of the action range
_MOST_TIES = 1  # episodes in which a choice may differ, since rounding settles a tie


def export(policy: str | os.PathLike[str], format: str, output: str | os.PathLike[str]) -> Path:
    """Writes a policy's whole control law for deployment, and keeps it only if it then acts as the policy does.

    Args:
        policy: A policy file, or a run's folder for its best policy.
        format: "c", "fmu", "keras", "onnx", "litert" or "savedmodel".
        output: A path that does not exist yet. For "c" and "fmu", its stem begins the C names.

    Returns:
        The path of the export.
    """
    law = ExportedLaw(StoredPolicy.read(policy))
    kind = str(format).strip().lower()
    path = user_path(output)
    _refuse_unfit(kind, path)
    episodes = MadeUpEpisodes(law)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".d4pg-") as folder:
        draft = Path(folder, f"model.{kind}").resolve()
        if kind in ("c", "fmu"):
            actions = _write_compiled(law, kind, draft, to_c.identifier(path), episodes.observations)
            usage = [f"It takes {len(law.inputs)} input(s) to {len(law.outputs)} action(s).", *law.usage()]
        else:
            model = TensorModel(law)
            write, load = backend(kind)
            with startup.standard_error_held():
                write(model, draft)
                actions = episodes.run_model(model, load(draft))
            usage = [model.description()]
        report = None if actions is None else episodes.compare(actions)
        draft.replace(path)
    print(f"Wrote {path}.", *usage)
    if report:
        print(report)
    else:
        notice("There is no C compiler here, so the header has not been run and compared with the policy.")
    if constant := [signal.name for signal in law.inputs if signal.trained_low == signal.trained_high]:
        names = ", ".join(map(repr, constant))
        notice(f"The policy never learnt to respond to these inputs, which were constant in training: {names:.300}")
    if kind == "fmu" and law.task.period is None:
        notice("The simulator gave no dt. Set the FMU's `period`, or it will act at every communication step.")
    return path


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


def _write_compiled(law: ExportedLaw, kind: str, draft: Path, name: str, observations: np.ndarray) -> np.ndarray | None:
    """Writes a header or an FMU. Returns its actions for `observations`, or None if there is no compiler."""
    if kind == "c":
        draft.write_text(to_c.header(law, name))
        return to_c.run(draft, name, observations) if to_c.compiler() else None
    from d4pg.commands.export import to_fmu

    to_fmu.write(law, name, draft)
    return to_fmu.run(draft, observations)


def backend(kind: str) -> tuple[Callable[[TensorModel, Path], None], Callable[[Path], Runner]]:
    """The functions that write and load "onnx", "keras", "litert" or "savedmodel". Only ONNX needs no TensorFlow."""
    if kind == "onnx":
        from d4pg.commands.export import to_onnx

        return to_onnx.write, to_onnx.load
    startup.start(threads=1, device="aside")
    from d4pg.commands.export import to_tensorflow

    return {
        "keras": (to_tensorflow.write_keras, to_tensorflow.load_keras),
        "litert": (to_tensorflow.write_litert, to_tensorflow.load_litert),
        "savedmodel": (to_tensorflow.write_savedmodel, to_tensorflow.load_savedmodel),
    }[kind]


class MadeUpEpisodes:
    """Episodes with inputs like those of training, on which an export's actions are compared with the policy's.

    Attributes:
        observations: The episodes as the C header takes them, [episodes, steps, numbers].
    """

    def __init__(self, law: ExportedLaw) -> None:
        self._law = law
        self._graph = law.step_graph()
        self._ranges = np.array([output.high - output.low or 1 for output in law.outputs])
        self._is_whole = np.concatenate([[head.is_whole] * head.numbers for _, head in law.task.actions.heads])
        rng = np.random.default_rng(0)
        steps = np.clip(3 * law.task.preprocessing.action_repeat, *_STEPS)
        middle, spread = np.array([_middle_and_spread(signal) for signal in law.inputs], np.float32).T
        self.observations = middle + spread * rng.standard_normal((_EPISODES, steps, len(law.inputs)), np.float32)
        for columns in law.masks:  # the option with the highest score is always allowed
            scores = rng.random(self.observations[..., columns].shape)
            self.observations[..., columns] = scores >= scores.max(-1, keepdims=True) / 2

    def run_model(self, model: TensorModel, runner: Runner) -> np.ndarray:
        """The actions of an export with named tensors, [episodes, steps, numbers]."""
        steps = [self._law.split(flat) for flat in self.observations.swapaxes(0, 1)]
        memory = np.zeros((_EPISODES, *model.inputs.get("memory", ())), np.float32)
        actions = []
        for step, fields in enumerate(steps):
            inputs = fields | {"memory": memory}
            for field, name in model.sensors.items():
                frames = [steps[max(0, step - age)][field] for age in reversed(range(model.frames))]
                inputs[name] = np.concatenate(frames, -1)
            results = runner(**{name: inputs[name] for name in model.inputs})
            memory = results.get("next_memory", memory)
            actions.append(results["actions"].reshape(_EPISODES, -1))
        return np.stack(actions, 1)

    def compare(self, actions: np.ndarray) -> str:
        """Says how near an export's actions on `observations` are to the policy's. Raises RunFailed if they differ."""
        expected = self._policy_actions(np.float32)
        # A law that feeds back its own action can amplify rounding. An episode counts until that shows in the policy.
        rounding = self._errors(self._policy_actions(np.float64), expected).max(-1)
        compared = np.logical_and.accumulate(rounding <= _ROUNDING, axis=1)
        compared[:, 0] = True
        errors = self._errors(actions, expected) * compared[..., None]
        has_tie = (errors[..., self._is_whole] > 0).any((1, 2))
        if has_tie.sum() <= _MOST_TIES:
            errors = errors[~has_tie]
            compared = compared[~has_tie]
        if not (error := errors.max()) <= _TOLERANCE:
            raise RunFailed(
                f"The export differs from the policy by {error:.2g} of the action range, so it was not kept."
            )
        steps = compared.sum()
        return f"Loaded back, it agrees with the policy within {error:.1g} of the action range on {steps} steps."

    def _errors(self, actions: np.ndarray, expected: np.ndarray) -> np.ndarray:
        """Absolute errors as shares of the action range, less the spacing of float32 at the expected value."""
        resolution = np.spacing(np.abs(expected).astype(np.float32))
        return np.maximum(np.abs(actions - expected) - resolution, 0) / self._ranges

    def _policy_actions(self, dtype: type) -> np.ndarray:
        state: np.ndarray = np.zeros((_EPISODES, *self._graph.inputs["state"]), dtype)
        actions = []
        for observation in self.observations.swapaxes(0, 1):
            action, state = self._graph.run(NUMPY, [observation.astype(dtype), state])
            actions.append(action)
        return np.stack(actions, 1)


def _middle_and_spread(signal: Signal) -> tuple[float, float]:
    """A mean and a deviation for a signal: from training, else from its bounds, else 0 and 1."""
    if math.isfinite(width := signal.trained_high - signal.trained_low):
        return signal.trained_low + width / 2, width / 20  # the normaliser clips at several deviations
    if (width := signal.high - signal.low) < 1e9:
        return signal.low + width / 2, width / 4
    return 0.0, 1.0
