"""The former home of this name."""

from d4pg.envs.vector import LockstepSimulators

__all__ = ["LockstepSimulators"]
