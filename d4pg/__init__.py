"""From a simulator to a controller: `train` one, then `load_policy`.

The names in `__all__` are the whole public Python interface. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from d4pg.errors import Refusal, RunFailed

if TYPE_CHECKING:
    from d4pg.acting.policy import load_policy
    from d4pg.training.launch import train

__version__ = "0.1.0"
__all__ = ["Refusal", "RunFailed", "load_policy", "train"]

# Imported on first use, so that a worker or a deployed policy pays only for what it needs.
_HOMES = {"load_policy": "d4pg.acting.policy", "train": "d4pg.training.launch"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'd4pg' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
