from d4pg.policy.task import Observer, Vector  # noqa: F401
