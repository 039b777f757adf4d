"""Hindsight replay (Andrychowicz et al. 2017): each step again, as if what was reached later had been the goal."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from d4pg.acting.jobs import Work
from d4pg.console import notice
from d4pg.envs.adapter import Goals
from d4pg.errors import Refusal
from d4pg.policy.spaces import Box, Composite
from d4pg.policy.task import Task
from d4pg.replay.statistics import Span, Statistics
from d4pg.replay.transitions import Rollout, joined, one_step

_GOALS_PER_STEP = 4
_ACHIEVED, _DESIRED = "achieved_goal", "desired_goal"


def obstacle(task: Task) -> str | None:
    """Why hindsight cannot be used, or None if it can."""
    if not task.has_goals or not isinstance(task.observation_space, Composite):
        return "the simulator has no compute_reward(), or no Dict of observation, achieved_goal and desired_goal"
    achieved, desired = (dict(task.observation_space.parts)[key] for key in (_ACHIEVED, _DESIRED))
    if task.observer.cameras or not (isinstance(achieved, Box) and getattr(desired, "shape", None) == achieved.shape):
        return "the observation has an image, or its goals are not two Boxes of one shape"
    if task.preprocessing.tracking:
        return "the errors of TRACKING were worked out for the true goal"
    return "a RESIDUAL controller acted for the true goal" if task.preprocessing.residual else None


class Hindsight:
    """Packs finished episodes into transitions with other goals, beside the algorithm's own adder.

    Each spans one step, since the steps that followed were taken for the true goal.

    Args:
        steps: the rewards that a row of the replay has room for.
        insist: whether to go on even if compute_reward() disagrees with what step() paid.
        reward_clip: REWARD_CLIP, which the rollouts' rewards have been through.
    """

    def __init__(
        self, task: Task, steps: int, insist: bool, reward_clip: float | None, rng: np.random.Generator
    ) -> None:
        assert isinstance(task.observation_space, Composite)
        self._task, self._steps, self._reward_clip, self._rng = task, steps, reward_clip or np.inf, rng
        self._goal_space = dict(task.observation_space.parts)[_ACHIEVED]
        self._places = {key: _place_of(key, task) for key in (_ACHIEVED, _DESIRED)}
        self._unfinished: dict[int, list[tuple[Rollout, list]]] = defaultdict(
            list
        )  # each environment's steps and infos
        self._is_trusted: bool | None = True if insist else None  # None until the first episode has shown it
        self._lowest_winning_reward = np.inf  # with which reaching the goal has ended an episode

    def __call__(self, rollout: Rollout, infos: list[list], goals: Goals | None) -> Work:
        """Returns transitions for the episodes that ended in this rollout, or None, and their Statistics.

        `infos` is [steps][environments], beside the rollout.
        """
        assert goals is not None
        transitions, statistics = [], Statistics()
        if self._is_trusted is False:
            return None, statistics
        for index in range(rollout.valid.shape[1]):
            for episode, episode_infos in self._finished_episodes(rollout, infos, index):
                if relabelled := self._relabel(episode, episode_infos, goals):
                    transitions.append(one_step(relabelled, self._steps))
                    span = Span.of(relabelled.rewards)
                    statistics += Statistics(
                        reward_span=span, return_span=span, terminations=int(relabelled.terminated.sum())
                    )
                yield None
        return joined(transitions) if transitions else None, statistics

    def _finished_episodes(self, rollout: Rollout, infos: list[list], index: int) -> list[tuple[Rollout, np.ndarray]]:
        """The episodes that ended in this environment, each as a rollout of its own and an object array of infos."""
        finished, rows = [], np.flatnonzero(rollout.valid[:, index])
        for run in filter(len, np.split(rows, np.flatnonzero(rollout.first[rows, index]))):
            if rollout.first[run[0], index]:
                self._unfinished[index] = []
            piece = rollout.map(lambda array: array[run, index : index + 1])  # noqa: B023
            self._unfinished[index].append((piece, [infos[row][index] for row in run]))
            if piece.ended[-1, 0]:
                pieces = self._unfinished.pop(index)
                joined_infos = np.fromiter((info for _, piece_infos in pieces for info in piece_infos), object)
                finished.append((Rollout.join([piece for piece, _ in pieces]), joined_infos))
        return finished

    def _relabel(self, episode: Rollout, infos: np.ndarray, goals: Goals) -> Rollout | None:
        """Repeats each step with goals that the episode achieved then or later (HER's "future" strategy)."""
        achieved, desired = self._goal(episode.next_observations, _ACHIEVED), self._goal(episode.observations, _DESIRED)
        if self._is_trusted is None:
            self._is_trusted = self._gives_what_was_paid(goals, achieved, desired, infos, episode.rewards[:, 0])
        if not self._is_trusted:
            return None
        true_rewards, repeat = _for_each(goals.reward, achieved, desired, infos), self._task.preprocessing.action_repeat
        steps = np.arange(len(infos)).repeat(_GOALS_PER_STEP)
        new_goals = achieved[self._rng.integers(steps, len(infos))]
        rewards = _for_each(goals.reward, achieved[steps], new_goals, infos[steps])
        if len(infos) > 1 and not np.ptp(rewards):  # it moved nothing, so it would only teach keeping away
            return None
        if goals.terminated and _is_written(goals.terminated, achieved, desired, infos):
            ended_by_true_goal = _for_each(goals.terminated, achieved, desired, infos) > 0
            ends_by_new_goal = _for_each(goals.terminated, achieved[steps], new_goals, infos[steps]) > 0
        else:
            ended_by_true_goal = np.zeros(len(infos), bool)
            ended_by_true_goal[-1] = episode.terminated[-1, 0] and self._won(goals, achieved, infos, true_rewards[-1])
            ends_by_new_goal = rewards >= self._lowest_winning_reward
        relabelled = episode.map(lambda array: array[steps])
        field, columns = self._places[_DESIRED]
        for observations in (relabelled.observations, relabelled.next_observations):
            observations[field][:, 0, columns] = new_goals.reshape(len(steps), 1, -1)
        if self._task.preprocessing.has_controller:
            relabelled.observations["suggestion"] = 0  # it was for the true goal
        # As a difference, so that whatever part of the reward does not depend on the goal stays.
        relabelled.rewards[:, 0] = self._clipped(relabelled.rewards[:, 0] + (rewards - true_rewards[steps]) * repeat)
        relabelled.terminated[:, 0] = ends_by_new_goal | (episode.terminated[:, 0] & ~ended_by_true_goal)[steps]
        relabelled.valid[:, 0] = np.isfinite(relabelled.rewards[:, 0])
        np.nan_to_num(relabelled.rewards, copy=False)
        return relabelled

    def _clipped(self, rewards: np.ndarray) -> np.ndarray:
        return np.clip(rewards, -self._reward_clip, self._reward_clip)

    def _goal(self, observations: np.ndarray, key: str) -> np.ndarray:
        """[steps, *shape]: the newest frame's goal, as the simulator gave it."""
        space, (field, columns) = self._goal_space, self._places[key]
        assert isinstance(space, Box)
        return observations[field][:, 0, columns[-1]].reshape(-1, *space.shape).astype(space.dtype)

    def _gives_what_was_paid(
        self, goals: Goals, achieved: np.ndarray, desired: np.ndarray, infos: np.ndarray, paid: np.ndarray
    ) -> bool:
        """Tries compute_reward() on an episode's true goals, and tells the user if it fails or disagrees."""
        try:
            computed = _for_each(goals.reward, achieved, desired, infos) * self._task.preprocessing.action_repeat
        except Exception as error:
            notice(f"Hindsight is off: compute_reward(achieved_goal, desired_goal, info) raised {error!r:.200}.")
            return False
        if np.isclose(self._clipped(computed), paid, rtol=1e-3, atol=1e-5).mean() < 0.5:
            notice("Hindsight is off: compute_reward() does not give what step() pays. HINDSIGHT=True insists.")
            return False
        return True

    def _won(self, goals: Goals, achieved: np.ndarray, infos: np.ndarray, last_reward: float) -> bool:
        """Whether an episode that terminated did so by reaching its goal."""
        won = infos[-1].get("is_success", infos[-1].get("success")) if isinstance(infos[-1], dict) else None
        if won is None:
            won = last_reward >= _for_each(goals.reward, achieved[-1:], achieved[-1:], infos[-1:])[0]
        if won:
            self._lowest_winning_reward = min(self._lowest_winning_reward, last_reward)
        return bool(won)


def _place_of(key: str, task: Task) -> tuple[str, np.ndarray]:
    """The field of an observation that holds this key, and its [stacked frames, numbers] columns there."""
    field, encode = next(item for item in task.observer.vectors.items() if len(item[1].columns(key)))
    return field, encode.columns(key) + encode.shape[0] * np.arange(task.preprocessing.frame_stack)[:, None]


def _is_written(function: Callable[..., object], achieved: np.ndarray, desired: np.ndarray, infos: np.ndarray) -> bool:
    """False for a method that a base class left unwritten, as GoalEnv does, or that takes other arguments."""
    try:
        return _for_one(function, achieved[0], desired[0], infos[0]) is not None
    except (NotImplementedError, TypeError):
        return False


def _for_each(
    function: Callable[..., object], achieved: np.ndarray, desired: np.ndarray, infos: np.ndarray
) -> np.ndarray:
    """The function's value for each row: in one call if it takes batches, or else one row at a time."""

    def for_row(row: int) -> float:
        if (value := _for_one(function, achieved[row], desired[row], infos[row])) is None:
            raise Refusal("compute_reward() and compute_terminated() must return one number for one goal.")
        return value

    try:
        together = np.asarray(function(achieved, desired, infos), np.float64).reshape(len(achieved))
        if np.allclose(together[[0, -1]], [for_row(0), for_row(-1)]):
            return together
    except Exception:  # it was written for one goal at a time; any other fault comes again below
        pass
    return np.array([for_row(row) for row in range(len(achieved))])


def _for_one(function: Callable[..., object], achieved: np.ndarray, desired: np.ndarray, info: object) -> float | None:
    """The function's value for one goal, also if it takes only batches. None if it does not give one number."""
    try:
        value = function(achieved, desired, info)
    except Exception:  # it may take only batches; any other fault comes again below
        value = None
    if value is None or np.size(value) != 1:  # type: ignore[arg-type]
        value = function(achieved[None], desired[None], np.array([info], object))
    return None if value is None or np.size(value) != 1 else np.asarray(value, np.float64).item()  # type: ignore[arg-type]
