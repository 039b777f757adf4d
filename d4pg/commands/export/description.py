"""What an export tells its user: when to call it, and what each input and output is."""

import math
import re
from typing import NamedTuple

from d4pg.policy import signals
from d4pg.policy.deployed import needs_controller
from d4pg.policy.signals import Signal
from d4pg.policy.stored import StoredPolicy

_CORRECTION = (
    "The output is the residual correction alone. Clip your controller's action to the bounds, add the correction, "
    "and clip again."
)
_CONTROLLER_INPUT = "It takes your controller's action as an input, and gives the corrected action."


class Description(NamedTuple):
    """An export's interface. Exports are handed on, so it holds no path and none of the simulator's arguments."""

    inputs: list[Signal]
    outputs: list[Signal]
    period: float | None  # seconds between two steps, if the simulator gave them
    usage: list[str]  # sentences

    @classmethod
    def of(cls, stored: StoredPolicy) -> "Description":
        task, period = stored.task, stored.task.period
        usage = [f"Its period is {period:.9g} s." if period else "Its period is one step of the simulator."]
        if (repeat := task.preprocessing.action_repeat) > 1:
            usage.append(f"Run it in every period: it holds each action for {repeat} of them (ACTION_REPEAT).")
        if signals.gives_correction(task):
            usage.append(_CORRECTION)
        if signals.takes_controller_action(task):
            usage.append(_CONTROLLER_INPUT)
        if repeat > 1 and needs_controller(stored):
            usage.append(
                f"Run your controller only in the first of every {repeat} periods, and hold its action. Do not count "
                "a period with a bad input, since the law does not."
            )
        return cls(signals.inputs(stored), signals.outputs(stored), period, usage)


def ranges_of(signal: Signal) -> str:
    """A signal's bounds in words, and whether the normaliser clips it or found it constant."""
    bounded = math.isfinite(signal.low) or math.isfinite(signal.high)
    text = f"{signal.low:.7g} to {signal.high:.7g}" if bounded else "no declared bounds"
    if signal.trained_low == signal.trained_high:
        return f"{text}; constant at {signal.trained_low:.7g} in training, so the policy never learnt to respond to it"
    if signal.trained_low > signal.low or signal.trained_high < signal.high:
        return f"{text}; the normaliser clips it to {signal.trained_low:.4g} to {signal.trained_high:.4g}"
    return text


def escaped(text: str, unsafe: str) -> str:
    """`text`, with each character that matches the pattern `unsafe` spelt as <U+XXXX>."""
    return re.sub(unsafe, lambda match: f"<U+{ord(match[0]):04X}>", text)
