from d4pg.policy.deployed import action_names, untrained_inputs  # noqa: F401
