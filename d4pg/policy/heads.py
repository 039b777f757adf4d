from d4pg.policy.actions import MASKED_LOGIT, Continuous  # noqa: F401
