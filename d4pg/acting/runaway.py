"""Cutting short the training episodes in which the plant runs away.

An unstable plant under a poor policy reaches states and costs that are many powers of ten beyond any that matter, and
they would swamp the replay, the normaliser and the critic's support. A step's regret is the best usual reward less its
own, so the rule does not depend on the reward's unit or offset.
"""

from collections import deque

import numpy as np

from d4pg.acting.monitor import Monitor
from d4pg.envs.simulator import Simulators

_FACTOR = 10.0  # a runaway's regret is this many times the usual, and a jump multiplies the regret by as much
_FIRST_STEPS = (20, 4000)  # nothing is cut before the first, and the usual regret is fixed at the second
_STEPS_PER_DOUBLING = 5000
_UPPER_QUANTILE = 0.95


class RunawayGuard(Monitor):
    """Ends an episode whose regret has grown, step by step, to ten times what the task itself asks a policy to face.

    That is the median regret of the agent's first steps, or the regret that arrives in one jump, as with an episode's
    start, a disturbance or a new set-point. The limit doubles for every 5,000 steps spent in episodes that were cut,
    so a policy is never kept for long from a costly stretch that it must pass through.

    Attributes:
        is_warming_up: Set it during the warm-up, in which a loop's own controller acts. A load arrives through the
            plant's lags, and so not as a jump, but whatever regret that controller meets is part of the task.
    """

    def __init__(self, simulators: Simulators) -> None:
        super().__init__(simulators)
        self._has_loop_controller = simulators.task.preprocessing.has_controller and bool(simulators.task.tracked)
        self._first_rewards: list[float] = []
        self._next_fit = 1  # the number of first rewards at which the two figures below are worked out again
        self._best_reward = self._median_regret = 0.0
        self._past_jumps: deque[float] = deque(maxlen=200)  # the largest of each recent episode
        self._usual_jump = self._controllers_regret = 0.0
        self.is_warming_up = False
        self._steps_in_cut_episodes = 0
        # These describe each simulator's current episode.
        self._worst_regret = [0.0] * simulators.count
        self._largest_jump = [0.0] * simulators.count
        self._steps = [0] * simulators.count

    def cut(self, indices: np.ndarray, rewards: np.ndarray, first: np.ndarray) -> list[int]:
        return [index for index in indices.tolist() if self.runs_away(index, rewards.item(index), first.item(index))]

    def runs_away(self, index: int, reward: float, first_step: bool) -> bool:
        """Takes in a simulator's step, and says whether its episode should be truncated after it."""
        if first_step:
            self._begin_episode(index)
        if len(self._first_rewards) < _FIRST_STEPS[1]:
            self._sample(reward)
        self._steps[index] += 1
        regret = self._best_reward - reward
        if regret > _FACTOR * self._worst_regret[index]:
            self._largest_jump[index] = regret
        self._worst_regret[index] = max(self._worst_regret[index], regret)
        if self.is_warming_up and self._has_loop_controller:
            self._controllers_regret = max(self._controllers_regret, regret)
        usual = max(self._median_regret, self._usual_jump, self._largest_jump[index], self._controllers_regret)
        limit = _FACTOR * usual * 2 ** (self._steps_in_cut_episodes // _STEPS_PER_DOUBLING)
        if regret <= limit or len(self._first_rewards) < _FIRST_STEPS[0]:
            return False
        self._steps_in_cut_episodes += self._steps[index]
        return True

    def _begin_episode(self, index: int) -> None:
        if self._steps[index]:
            self._past_jumps.append(self._largest_jump[index])
            self._usual_jump = sorted(self._past_jumps)[int(_UPPER_QUANTILE * (len(self._past_jumps) - 1))]
        self._worst_regret[index] = self._largest_jump[index] = 0.0
        self._steps[index] = 0

    def _sample(self, reward: float) -> None:
        self._first_rewards.append(reward)
        if len(self._first_rewards) >= self._next_fit:
            self._next_fit += 1 + self._next_fit // 8
            median, self._best_reward = np.quantile(self._first_rewards, (0.5, _UPPER_QUANTILE)).tolist()
            self._median_regret = self._best_reward - median
