"""Checking each name and value that a user gave, by itself."""

import difflib

from d4pg.config.fields import checked, rules
from d4pg.config.presets import PRESETS
from d4pg.console import notice
from d4pg.errors import Refusal
from d4pg.files import Json

# Older params files carry these. They follow from the environment, or from the replay being a ring.
_NOT_NEEDED = {
    *("STATE_DIMS", "STATE_BOUND_LOW", "STATE_BOUND_HIGH"),
    *("ACTION_DIMS", "ACTION_BOUND_LOW", "ACTION_BOUND_HIGH"),
    "REPLAY_MEM_REMOVE_STEP",
}


def check_values(settings_class: type, given: Json) -> Json:
    known = rules(settings_class)
    if spare := sorted(given.keys() & _NOT_NEEDED):
        notice(f"These settings are not needed, and are ignored: {', '.join(spare)}.")
    values: Json = {}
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
