from d4pg.policy.parts import Absolute  # noqa: F401
