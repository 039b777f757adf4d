"""From the values that a user gave to complete, consistent settings."""

import difflib
import os
from pathlib import Path
from typing import Any

import psutil

from d4pg.config.fields import checked, rules
from d4pg.config.presets import ALGORITHM_DEFAULTS, BUDGETS, DEFAULT_BUDGET, PRESETS
from d4pg.config.settings import Settings
from d4pg.console import notice
from d4pg.errors import Refusal

LIMITS = ("NUM_STEPS_TRAIN", "MAX_ENV_STEPS", "MAX_SECONDS")

# Older params files carry these. They follow from the environment, or from the replay being a ring.
_NOT_NEEDED = {
    *("STATE_DIMS", "STATE_BOUND_LOW", "STATE_BOUND_HIGH"),
    *("ACTION_DIMS", "ACTION_BOUND_LOW", "ACTION_BOUND_HIGH"),
    "REPLAY_MEM_REMOVE_STEP",
}
_MOST_DEFAULT_AGENTS = 8
_STOCK_ENVS = 8  # over all agents: enough to spread the cost of a policy call


def check_values(settings_class: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Checks each name and value by itself."""
    known = rules(settings_class)
    if spare := sorted(given.keys() & _NOT_NEEDED):
        notice(f"These settings are not needed, and are ignored: {', '.join(spare)}.")
    values = {}
    for name, value in given.items():
        if name in known:
            values[name] = checked(settings_class, name, value)
        elif name not in _NOT_NEEDED:
            nearest = difflib.get_close_matches(name.upper(), known, n=1, cutoff=0.5)
            advice = f"Did you mean {nearest[0]}?" if nearest else "`d4pg init` writes a file that lists them."
            raise Refusal(f"{name} is not a setting. {advice} (Give a helper of your own a lower-case name.)")
    if values.get("PRESET") is not None:
        values["PRESET"] = values["PRESET"].strip().lower()
        if values["PRESET"] not in PRESETS:
            raise Refusal(f"PRESET must be one of {', '.join(PRESETS)}, not {given['PRESET']!r}.")
    return values


def resolve(given: dict[str, Any], env_name: str, stock: bool, stored: dict[str, Any] | None = None) -> Settings:
    """Lays checked values over the defaults, the preset and a resumed run's `stored` settings.

    `stock` says that the environment is one of which a process can safely hold several.
    """
    chosen = {**(stored or {}), **given}
    algo = chosen.get("ALGO", Settings.ALGO)
    values = {**ALGORITHM_DEFAULTS[algo], **PRESETS.get(chosen.get("PRESET", ""), {}), **chosen}
    if all(values.get(name) is None for name in LIMITS):
        values["MAX_ENV_STEPS"] = BUDGETS.get(env_name, {}).get(algo, DEFAULT_BUDGET)
    if values.get("NUM_AGENTS") is None:
        # PPO's learner and agents take turns, and A3C's learner has next to nothing to do.
        learner_cores = 0 if algo in ("PPO", "A3C") else 1
        values["NUM_AGENTS"] = max(1, min(available_cores() - learner_cores, _MOST_DEFAULT_AGENTS))
    if values.get("ENVS_PER_AGENT") is None:
        sharing = values["NUM_AGENTS"] if algo == "D4PG" else 1
        values["ENVS_PER_AGENT"] = max(1, _STOCK_ENVS // sharing) if stock else 1
    settings = Settings(**values)
    _refuse_contradictions(settings)
    _notice_idle_settings(settings, given)
    return settings


def _refuse_contradictions(settings: Settings) -> None:
    s = settings
    if s.V_MIN is not None and s.V_MAX is not None and s.V_MIN >= s.V_MAX:
        raise Refusal(f"V_MIN ({s.V_MIN:g}) must be below V_MAX ({s.V_MAX:g}). Leave both out to have them found.")
    if s.RECURRENT and s.ALGO != "PPO":
        raise Refusal(f'RECURRENT is not supported with {s.ALGO}. Use ALGO="PPO", or FRAME_STACK for memory.')
    if s.PRESET == "classic" and s.ALGO != "D4PG":
        raise Refusal(f'PRESET="classic" is a form of D4PG, but ALGO is {s.ALGO}. Remove one of them.')
    batch = {"D4PG": "BATCH_SIZE", "ACER": "ROLLOUT_STEPS"}.get(s.ALGO)
    if batch and s.REPLAY_MEM_SIZE is not None and getattr(s, batch) > s.REPLAY_MEM_SIZE:
        raise Refusal(f"REPLAY_MEM_SIZE ({s.REPLAY_MEM_SIZE}) must be at least {batch} ({getattr(s, batch)}).")
    if s.ALGO == "PPO" and s.BATCH_SIZE > s.ROLLOUT_STEPS:
        raise Refusal(f"BATCH_SIZE ({s.BATCH_SIZE}) must be at most ROLLOUT_STEPS ({s.ROLLOUT_STEPS}).")
    if s.USE_BATCH_NORM and s.ALGO == "D4PG" and s.BATCH_SIZE < 2:
        raise Refusal("USE_BATCH_NORM needs a BATCH_SIZE of 2 or more.")
    if s.RAY_ADDRESS is not None and s.LAUNCHER != "ray":
        notice('RAY_ADDRESS has no effect without LAUNCHER="ray".')


def _notice_idle_settings(settings: Settings, given: dict[str, Any]) -> None:
    idle = [
        name
        for name, rule in rules(Settings).items()
        if name in given and settings.ALGO not in rule.algos and rule.algos
    ]
    if idle:
        notice(f"With {settings.ALGO}, setting {', '.join(idle)} has no effect.")
    if settings.REPRODUCIBLE and settings.NUM_STEPS_TRAIN is None and settings.MAX_ENV_STEPS is None:
        notice("REPRODUCIBLE needs MAX_ENV_STEPS or NUM_STEPS_TRAIN: a run that the clock ends will vary.")


def available_cores() -> int:
    """The cores that this process may use, counting a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _cgroup_numbers("cpu.max")
    return max(1, min(cores, round(quota[0] / quota[1]))) if len(quota) == 2 else cores


def available_memory() -> int:
    """The bytes of memory in this machine or container."""
    return min([psutil.virtual_memory().total, *_cgroup_numbers("memory.max")])


def _cgroup_numbers(name: str) -> list[int]:
    try:
        return [int(word) for word in Path("/sys/fs/cgroup", name).read_text().split()]
    except (OSError, ValueError):  # no such file, or "max"
        return []
