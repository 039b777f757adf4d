"""From the values that a user gave to complete, consistent settings."""

from d4pg.algorithms.builtin import algorithm
from d4pg.config.fields import rules
from d4pg.config.presets import BUDGETS, D4PG_ONLY_PRESETS, DEFAULT_BUDGET, PRESETS
from d4pg.config.settings import Settings
from d4pg.config.values import check_values
from d4pg.console import notice
from d4pg.errors import Refusal
from d4pg.files import Json
from d4pg.machine import available_cores

MOST_AGENTS = 8  # the largest default of NUM_AGENTS
BUDGET_SETTINGS = ("NUM_STEPS_TRAIN", "MAX_ENV_STEPS", "MAX_SECONDS")
# For these, None means "choose for me": it does not override a preset, an algorithm's default or a checkpoint.
AUTOMATIC = (
    *("DISCOUNT_RATE", "ENV_STEPS_PER_UPDATE", "N_STEP_RETURNS", "WARMUP_STEPS", "IMAGES", "HINDSIGHT"),
    *("MEMORY", "TRACKING", "LIMITS", "MAX_TRAVEL", "CONTROLLER", "DENSE1_SIZE", "DENSE2_SIZE"),
    *("ACTOR_NETWORK", "CRITIC_NETWORK"),
)
# An algorithm that lacks one of these refuses it, since ignoring it would solve another problem than the user's.
_NEVER_IGNORED = (
    *("RECURRENT", "CONTROLLER", "RESIDUAL", "DEMONSTRATIONS", "HINDSIGHT", "LIMITS", "MAX_TRAVEL"),
    *("ACTOR_LOSSES", "CRITIC_LOSSES", "EXPLORATION"),
)
# Giving one of these sets aside the values of a preset or an algorithm that would take its place.
_OVERRIDES = {
    "DENSE1_SIZE": ("ACTOR_NETWORK", "CRITIC_NETWORK"),
    "DENSE2_SIZE": ("ACTOR_NETWORK", "CRITIC_NETWORK"),
    "UPDATE_AGENT_EP": ("UPDATE_AGENT_STEPS",),
}


def resolve(given: Json, env_name: str, stock: bool, stored: Json | None = None) -> Settings:
    """Lays checked values over the defaults, the preset and the `stored` settings of an earlier run.

    `stock` says that the environment is Gymnasium's or d4pg's own, so that one process can safely hold several.
    """
    given = {name: value for name, value in given.items() if value is not None or name not in AUTOMATIC}
    chosen = {**(stored or {}), **given}
    algo = algorithm(chosen.get("ALGO", Settings.ALGO))
    set_aside = {name for own in given for name in _OVERRIDES.get(own, ())}
    preset = PRESETS.get(chosen.get("PRESET", ""), {})
    values = {**check_values(Settings, dict(algo.defaults)), **preset}
    values = {name: value for name, value in values.items() if name not in set_aside} | chosen
    if "TAU" in given and "TARGET_UPDATE_PERIOD" not in given:  # also in place of a checkpoint's hard updates
        values.pop("TARGET_UPDATE_PERIOD", None)
    if all(values.get(name) is None for name in BUDGET_SETTINGS):
        values["MAX_ENV_STEPS"] = BUDGETS.get(env_name, {}).get(algo.family, DEFAULT_BUDGET)
    if values.get("NUM_AGENTS") is None:
        values["NUM_AGENTS"] = max(1, min(available_cores() - algo.learner_cores, MOST_AGENTS))
    if values.get("ENVS_PER_AGENT") is None:
        # A controller that is a plain function may keep its state in globals.
        several = stock and values.get("CONTROLLER") is None
        values["ENVS_PER_AGENT"] = algo.envs_per_agent(values["NUM_AGENTS"]) if several else 1
    settings = Settings(**values)
    _refuse_contradictions(settings)
    algo.refuse_settings(settings)
    _notice_unused_settings(settings, given)
    return settings


def applies(setting: str, algo: object) -> bool:
    """Whether the algorithm that this value of ALGO stands for takes any notice of a setting."""
    return algorithm(algo).uses(setting)


def _refuse_contradictions(s: Settings) -> None:
    algo = algorithm(s.ALGO)
    for name in _NEVER_IGNORED:
        if getattr(s, name) not in (None, False, ()) and not algo.uses(name):
            algos = " or ".join(rules(Settings)[name].algos or ["D4PG"])
            raise Refusal(f"{name} is not supported with {algo.name}. Remove it, or use {algos}.")
    if s.PRESET in D4PG_ONLY_PRESETS and algo.family != "D4PG":
        raise Refusal(f'PRESET="{s.PRESET}" is a form of D4PG, but ALGO is {algo.name}. Remove one of them.')
    if s.RESIDUAL is not None and s.CONTROLLER is None:
        raise Refusal("RESIDUAL is a correction to a controller. Give CONTROLLER too.")
    if s.RESIDUAL is not None and s.DEMONSTRATIONS is not None:
        raise Refusal("DEMONSTRATIONS hold whole actions, and RESIDUAL learns a correction. Remove one of them.")
    if s.RAY_ADDRESS is not None and s.LAUNCHER != "ray":
        notice('RAY_ADDRESS has no effect without LAUNCHER="ray".')


def _notice_unused_settings(settings: Settings, given: Json) -> None:
    if unused := [name for name in given if given[name] not in (None, False) and not applies(name, settings.ALGO)]:
        notice(f"With {algorithm(settings.ALGO).name}, setting {', '.join(unused)} has no effect.")
    if settings.REPRODUCIBLE and settings.NUM_STEPS_TRAIN is None and settings.MAX_ENV_STEPS is None:
        notice("REPRODUCIBLE needs MAX_ENV_STEPS or NUM_STEPS_TRAIN: a run that the clock ends will vary.")
