"""Checking each name and value that a user gave, by itself."""

import difflib
from collections.abc import Collection

from d4pg.config.fields import checked, rules
from d4pg.config.presets import PRESETS
from d4pg.console import notice
from d4pg.errors import Refusal
from d4pg.files import Json

# A checkpoint's value for one of these is dropped. A user who still gives one gets a notice, and the run goes on.
REMOVED_SETTINGS: tuple[str, ...] = (
    # These follow from the environment, or from the replay being a ring.
    *("STATE_DIMS", "STATE_BOUND_LOW", "STATE_BOUND_HIGH"),
    *("ACTION_DIMS", "ACTION_BOUND_LOW", "ACTION_BOUND_HIGH"),
    "REPLAY_MEM_REMOVE_STEP",
    "N_STEP_WINDOW",  # the share of n-step transitions follows their measured bias
)

# What other libraries and papers call our settings. These are only suggested, never accepted.
_OTHER_NAMES = {
    "RANDOM_SEED": ("SEED", "RNG_SEED", "RANDOM_STATE"),
    "ENV": ("ENV_ID", "ENV_NAME", "ENVIRONMENT", "SIMULATOR", "TASK"),
    "ALGO": ("ALGORITHM", "AGENT"),
    "DISCOUNT_RATE": ("GAMMA", "DISCOUNT", "DISCOUNT_FACTOR"),
    "MAX_ENV_STEPS": ("STEPS", "NUM_STEPS", "MAX_STEPS", "TIMESTEPS", "TOTAL_STEPS", "TOTAL_TIMESTEPS"),
    "MAX_EP_LENGTH": ("MAX_EPISODE_STEPS", "EPISODE_LENGTH", "TIME_LIMIT"),
    "ACTOR_LEARNING_RATE": ("LR", "LEARNING_RATE", "ACTOR_LR", "POLICY_LR"),
    "CRITIC_LEARNING_RATE": ("LR", "LEARNING_RATE", "CRITIC_LR", "Q_LR"),
    "REPLAY_MEM_SIZE": ("BUFFER_SIZE", "REPLAY_SIZE", "REPLAY_BUFFER_SIZE"),
    "WARMUP_STEPS": ("LEARNING_STARTS", "START_STEPS"),
    "NUM_AGENTS": ("WORKERS", "NUM_WORKERS", "N_WORKERS", "NUM_ACTORS"),
    "ENVS_PER_AGENT": ("N_ENVS", "NUM_ENVS"),
    "ACTION_REPEAT": ("FRAME_SKIP",),
    "ACTOR_NETWORK": ("NET_ARCH", "HIDDEN_SIZES"),
    "NUM_EPS_EVAL": ("N_EVAL_EPISODES", "EVAL_EPISODES"),
    "EVAL_EVERY": ("EVAL_FREQ", "EVAL_INTERVAL"),
    "ENTROPY_BONUS": ("ENT_COEF",),
    "RUN_DIR": ("OUTPUT", "OUTPUT_DIR", "SAVE_DIR"),
    "LOG_DIR": ("TENSORBOARD_LOG",),
    "DEVICE": ("GPU", "CUDA"),
    "CALLBACKS": ("CALLBACK",),
    "EXPLORATION": ("ACTION_NOISE",),
    "TARGET_NOISE": ("TARGET_POLICY_NOISE",),
    "TRACKER": ("MLFLOW", "WANDB", "LOGGER"),
}


def check_values(settings_class: type, given: Json) -> Json:
    """`given`, with each value as its setting's type. Refuses an unknown name, and a value that does not fit."""
    known = rules(settings_class)
    if removed := sorted(name for name in given if name in REMOVED_SETTINGS):
        notice(f"These settings are not needed, and are ignored: {', '.join(removed)}.")
    values: Json = {}
    for name, value in given.items():
        if name in known:
            values[name] = checked(settings_class, name, value)
        elif name not in removed:
            meant = " or ".join(_likely_meant(name.upper().replace("-", "_"), known))
            advice = f"Did you mean {meant}?" if meant else "docs/settings.md lists them."
            raise Refusal(f"{name} is not a setting. {advice} (Give a helper of your own a lower-case name.)")
    if values.get("PRESET") is not None:
        values["PRESET"] = values["PRESET"].strip().lower()
        if values["PRESET"] not in PRESETS:
            raise Refusal(f"PRESET must be one of {', '.join(PRESETS)}, not {given['PRESET']!r}.")
    return values


def _likely_meant(name: str, known: Collection[str]) -> list[str]:
    """Settings that go by this name elsewhere; else those that contain its words; else the nearest in spelling."""
    if name in known:
        return [name]
    by_other_name = [setting for setting in known if name in _OTHER_NAMES.get(setting, ())]
    by_words = [setting for setting in known if set(name.split("_")) <= set(setting.split("_"))]
    return by_other_name or by_words[:3] or difflib.get_close_matches(name, known, n=1, cutoff=0.6)
