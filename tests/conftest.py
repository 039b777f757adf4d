"""What every test shares: an empty working folder, seeded properties, and a TensorFlow that starts cheaply."""

import gc
import os
import sys

import pytest
from hypothesis import settings

# Set before any import reads them, and inherited by the processes that tests start. Spare threads would only spin.
os.environ.update(TF_NUM_INTRAOP_THREADS="1", TF_NUM_INTEROP_THREADS="1", OPENBLAS_NUM_THREADS="1")
os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", KERAS_BACKEND="tensorflow", D4PG_COMPILE="0")
# No test may report to a tracking service.
os.environ.update(
    MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false"
)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make a million lasting objects, which every garbage collection would walk again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def imports_stay_frozen(monkeypatch):
    """`d4pg.train` ends by thawing all objects and collecting them, which takes longer than many a test's run."""
    monkeypatch.setattr(gc, "unfreeze", lambda: None)


@pytest.fixture(autouse=True)
def compiled_where_asked_for(request, monkeypatch):
    """Compiling an update outlasts most tests. Those marked `xla` compile, and so do the processes that they start."""
    if request.node.get_closest_marker("xla"):
        monkeypatch.setenv("D4PG_COMPILE", "1")
        if helpers := sys.modules.get("helpers"):
            monkeypatch.setitem(helpers.ENVIRONMENT, "D4PG_COMPILE", "1")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def no_learning(monkeypatch):
    """D4PG's updates are counted but not made. Tracing one takes seconds, which a test of the runtime can save."""
    monkeypatch.setattr("d4pg.algorithms.d4pg.D4PGLearner.update", lambda *arguments: None)
