"""The former home of these names."""

from d4pg.envs.simulator import ACTUATOR_GAIN, DEAD_TIME, IS_VARIED, MOST_DEAD_TIME, Scenario, refuse_bad_plant

__all__ = ["ACTUATOR_GAIN", "DEAD_TIME", "IS_VARIED", "MOST_DEAD_TIME", "Scenario", "refuse_bad_plant"]
