"""The ways in which a command ends badly."""

import importlib.util


class Refusal(ValueError):
    """The settings, the environment or a file cannot be used. The message gives the cause and the remedy."""


class RunFailed(RuntimeError):
    """The work started and could not go on. What could be saved is saved."""


class PartFailed(RunFailed):
    """A part that the user wrote is broken, so a new worker would fail in the same way.

    A worker's job raises it `from` the part's own exception, with a message that names the part.
    """


class NonFinite(ValueError):
    """A number from the simulator is NaN, infinite, or too large to square in float32."""


class Diverged(RunFailed):
    """The learner's numbers are not finite, so its state must not be saved."""

    def __init__(self, sign: str) -> None:
        super().__init__(
            f"The learner diverged ({sign}). Earlier checkpoints are untouched: "
            "lower the learning rates, and continue with RESUME=True."
        )


def missing_extra(purpose: str, extra: str) -> Refusal:
    """The refusal that says how to install the optional dependency that `purpose` needs."""
    return Refusal(f'{purpose} needs the {extra!r} extra. In the d4pg checkout, run:\n  pip install ".[{extra}]"')


def require(module: str, purpose: str, extra: str) -> None:
    """Refuses unless `module` is installed. It is not imported."""
    if importlib.util.find_spec(module) is None:
        raise missing_extra(purpose, extra)
