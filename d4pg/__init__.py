"""From a simulator to a controller: `train` one, `evaluate` it, and `export` it or `load_policy`.

The names in `__all__` are the whole public Python interface. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from d4pg.errors import Refusal, RunFailed

if TYPE_CHECKING:
    from d4pg.algorithms.algorithm import Algorithm
    from d4pg.algorithms.critics import Critic
    from d4pg.algorithms.custom import Learner
    from d4pg.commands.evaluate import evaluate
    from d4pg.commands.export.export import export
    from d4pg.commands.train import train
    from d4pg.control.plants.loop import Loop
    from d4pg.policy.deployed import load_policy
    from d4pg.training.callbacks import Callback
    from d4pg.training.outcome import Result
    from d4pg.training.trained_agent import load_agent

__version__ = "0.3.0"
__all__ = [
    "Algorithm",
    "Callback",
    "Critic",
    "Learner",
    "Loop",
    "Refusal",
    "Result",
    "RunFailed",
    "evaluate",
    "export",
    "load_agent",
    "load_policy",
    "train",
]

# Imported on first use, so that a worker or a deployed policy pays only for what it needs.
_HOMES = {
    "train": "d4pg.commands.train",
    "evaluate": "d4pg.commands.evaluate",
    "export": "d4pg.commands.export.export",
    "load_policy": "d4pg.policy.deployed",
    "load_agent": "d4pg.training.trained_agent",
    "Result": "d4pg.training.outcome",
    "Loop": "d4pg.control.plants.loop",
    "Algorithm": "d4pg.algorithms.algorithm",
    "Learner": "d4pg.algorithms.custom",
    "Critic": "d4pg.algorithms.critics",
    "Callback": "d4pg.training.callbacks",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'd4pg' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
