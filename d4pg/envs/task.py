"""What a learner and a stored policy know of an environment."""

from dataclasses import dataclass
from typing import Any

from d4pg.envs.observations import Observer
from d4pg.envs.spaces import Actions, Space


@dataclass(frozen=True)
class Controls:
    """How a policy is wired to its simulator."""

    action_repeat: int = 1
    max_episode_steps: int | None = None
    frame_stack: int = 1
    frame_size: int | None = None
    greyscale: bool = False
    from_pixels: bool = False

    @classmethod
    def of(cls, settings: Any) -> "Controls":
        s = settings
        return cls(s.ACTION_REPEAT, s.MAX_EP_LENGTH, s.FRAME_STACK, s.FRAME_SIZE, s.GREYSCALE, s.FROM_PIXELS)


@dataclass(frozen=True)
class Task:
    observation_space: Space
    action_space: Space
    controls: Controls
    reward_gain: float = 1.0  # what an older wrapper's normalise_reward() multiplies by

    def observer(self) -> Observer:
        controls = self.controls
        return Observer(self.observation_space, controls.frame_stack, controls.frame_size, controls.greyscale)

    def actions(self, trained_for: Space | None = None) -> Actions:
        return Actions(self.action_space, trained_for)

    def fits(self, other: "Task") -> bool:
        """Whether a network made for one can run on the other."""
        actions, others = self.actions(), other.actions()
        same_actions = (actions.discrete, actions.size) == (others.discrete, others.size)
        return same_actions and self.observer().shape == other.observer().shape

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Task":
        return cls(**{**stored, "controls": Controls(**stored["controls"])})
