"""Loading TensorFlow quickly and quietly. Nothing else in this package is imported before `start` has run."""

import contextlib
import gc
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence

from d4pg.errors import Refusal
from d4pg.networks import code_cache

# Keras imports these if they are installed, for features that we do not use. They take over a second.
OPTIONAL_IMPORTS = ("scipy", "matplotlib", "pandas", "jax", "torch", "IPython", "sklearn")
_unwanted: set[str] = set()  # the modules that `start` was asked to hide


def start(threads: int, device: str = "auto", without: Sequence[str] = ()) -> None:
    """`device` is DEVICE, or "aside" for the CPU where that can still be chosen.

    `without` hides modules from Keras for good, so it suits only a process that is ours alone.
    """
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    _unwanted.update(without)
    can_cache = device != "aside" and "tensorflow" not in sys.modules
    caching = code_cache.xla_cache_flag_set() if can_cache else contextlib.nullcontext()
    with lean_imports(), standard_error_held(), caching:
        import keras
        import tensorflow as tf

        # These are fixed once TensorFlow has run anything, as in a script's second run.
        with contextlib.suppress(RuntimeError):
            tf.config.threading.set_intra_op_parallelism_threads(threads)
            tf.config.threading.set_inter_op_parallelism_threads(1)
        with contextlib.suppress(RuntimeError):
            if device in ("cpu", "aside"):
                tf.config.set_visible_devices([], "GPU")
            for card in tf.config.get_visible_devices("GPU"):
                tf.config.experimental.set_memory_growth(card, True)
        tf.get_logger().setLevel("ERROR")
        if suits_xla(convolves=False):
            tf.function(lambda x: x + 1, jit_compile=True, autograph=False)(tf.zeros(1))  # XLA greets on first use
    if keras.backend.backend() != "tensorflow":
        raise Refusal("Keras was imported with another backend. Set KERAS_BACKEND=tensorflow.")
    if device == "gpu" and not gpu():
        raise Refusal(
            'DEVICE="gpu", but TensorFlow sees no GPU. On Linux, run `pip install ".[gpu]"`; or remove DEVICE.'
        )
    if device == "cpu" and gpu():
        raise Refusal('DEVICE="cpu" comes too late: this program has already used the GPU. Start it again.')


def gpu() -> str | None:
    """The name of the GPU that the learner uses, if any."""
    import tensorflow as tf

    found = tf.config.get_visible_devices("GPU")
    return tf.config.experimental.get_device_details(found[0]).get("device_name", found[0].name) if found else None


def optimises() -> bool:
    """False under D4PG_COMPILE=0, which suits very short runs: updates are slower, but begin seconds sooner."""
    return os.environ.get("D4PG_COMPILE") != "0"


def suits_xla(convolves: bool) -> bool:
    """Whether to compile a function with XLA. `convolves` says that it has convolutions."""
    if not optimises():
        return False
    if gpu():
        return sys.platform != "darwin"  # Apple's Metal plug-in has no XLA
    return not convolves  # on a CPU, TensorFlow's own convolutions are several times faster


class _Hiding:
    """An import hook under which the unwanted packages, and any of their modules not yet loaded, seem to be missing."""

    def find_spec(self, name: str, *where: object) -> None:
        if name.partition(".")[0] in _unwanted:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


@contextlib.contextmanager
def lean_imports() -> Iterator[None]:
    """Encloses the import of a large library, to hide unwanted modules from it and pause garbage collection.

    Such an import makes up to a million lasting objects. They are frozen, so that no later collection walks them.
    """
    hiding = _Hiding()
    sys.meta_path.insert(0, hiding)
    was_collecting, modules = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules:
            gc.freeze()
        if was_collecting:
            gc.enable()
        sys.meta_path.remove(hiding)


@contextlib.contextmanager
def standard_error_held() -> Iterator[None]:
    """TensorFlow's native code writes before its log level applies. That is shown only if loading fails."""
    sys.stderr.flush()
    original = os.dup(2)
    with tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), 2)
        try:
            yield
        except Exception:
            held.seek(0)
            os.write(original, held.read())
            raise
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)
