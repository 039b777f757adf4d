"""The settings that a policy must carry with it."""

import math
from dataclasses import dataclass
from typing import Any

from d4pg.config import fields
from d4pg.config.settings import Settings
from d4pg.policy.spaces import whole_numbers
from d4pg.policy.tracking import PidGains

_MOST_POLES = 16  # training gives 6, and a damaged file must not ask for all the machine's memory


@dataclass(frozen=True)
class Preprocessing:
    """How a policy is connected to its simulator. Most fields are the settings of the same names.

    With the defaults, the network sees the simulator's observation and its action is the simulator's.
    """

    action_repeat: int = 1
    max_episode_steps: int | None = None
    frame_stack: int = 1
    frame_size: int | None = None
    greyscale: bool = False
    from_pixels: bool = False
    images: bool | tuple[str, ...] | None = None
    critic_only: tuple[str, ...] = ()
    max_action_change: tuple[float, ...] | None = None
    residual: float | None = None
    has_controller: bool = False
    tracking: fields.SignalPairs | None = None
    limits: fields.Bounds | None = None
    memory: tuple[float, ...] = ()  # the poles of MEMORY's leaky averages, which a probe finds before training
    pid: PidGains | None = None  # under RESIDUAL with CONTROLLER="pi": the loops that the law itself runs
    stacked_images: bool = True  # False in files from before a stack of frames counted as an image

    @classmethod
    def of(cls, settings: Settings) -> "Preprocessing":
        """The preprocessing that the settings ask for, without `memory` and `pid`, which probes find later."""
        return cls(
            action_repeat=settings.ACTION_REPEAT,
            max_episode_steps=settings.MAX_EP_LENGTH,
            frame_stack=settings.FRAME_STACK,
            frame_size=settings.FRAME_SIZE,
            greyscale=settings.GREYSCALE,
            from_pixels=settings.FROM_PIXELS,
            images=settings.IMAGES,
            critic_only=settings.CRITIC_ONLY or (),
            max_action_change=settings.MAX_ACTION_CHANGE,
            residual=settings.RESIDUAL,
            has_controller=settings.CONTROLLER is not None,
            tracking=settings.TRACKING,
            limits=settings.LIMITS,
        )

    @classmethod
    def from_json(cls, stored: dict) -> "Preprocessing":
        """The reverse of `dataclasses.asdict`. Raises ValueError or TypeError for what no settings would give."""
        values: dict[str, Any] = {name: tuple(x) if isinstance(x, list) else x for name, x in stored.items()}
        values.setdefault("stacked_images", False)
        parsers = {"tracking": fields.signal_pairs, "limits": fields.bounds}
        values |= {name: parse(name, stored[name]) for name, parse in parsers.items() if stored.get(name) is not None}
        if stored.get("pid") is not None:
            values["pid"] = PidGains.from_json(stored["pid"])
        preprocessing = cls(**values)
        preprocessing._check()
        return preprocessing

    def _check(self) -> None:
        whole_numbers([self.action_repeat], 1, 100_000)
        whole_numbers([self.frame_stack], 1, 64)
        whole_numbers([] if self.max_episode_steps is None else [self.max_episode_steps], 1)
        whole_numbers([] if self.frame_size is None else [self.frame_size], 8, 256)
        keys = (*self.critic_only, *(() if isinstance(self.images, bool | None) else self.images))
        sizes = (*(self.max_action_change or ()), *(() if self.residual is None else (self.residual,)))
        conditions = (
            all(isinstance(key, str) for key in keys),
            all(0 < size < math.inf for size in sizes),
            all(isinstance(flag, bool) for flag in (self.greyscale, self.from_pixels, self.has_controller)),
            len(self.memory) <= _MOST_POLES and all(0 <= pole < 1 for pole in self.memory),
            self.has_controller or not self.residual,
            self.pid is None or (self.residual and self.tracking),
        )
        if not all(conditions):
            raise ValueError("its preprocessing is out of range")
