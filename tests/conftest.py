import sys

import pytest
import threadpoolctl
from hypothesis import settings

from d4pg.learning import startup

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_collection():
    startup.start(threads=1)  # before a test module imports TensorFlow with its default threads
    threadpoolctl.threadpool_limits(1, "blas")  # as in a run: spare threads only spin


@pytest.fixture(autouse=True)
def xla_where_asked_for(request, monkeypatch):
    """Optimising and compiling a graph outlast most tests. Those marked `xla` do both, as do runs in a new process."""
    import tensorflow as tf

    plain = not request.node.get_closest_marker("xla")
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": plain})
    if plain:
        monkeypatch.setattr(startup, "suits_xla", lambda convolves: False)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
