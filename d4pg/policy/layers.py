from d4pg.policy.graph import LAYER_NORM_EPSILON, lstm, standardise  # noqa: F401
