"""From a policy's evaluation episodes to its row of eval.csv, and which of two rows is the better policy."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from d4pg.acting.evaluator import summarise
from d4pg.acting.jobs import Episode
from d4pg.storage.tables import Row

_RUNAWAY_FACTOR = 100
_FAULTS = ("non_finite_episodes", "runaway")  # gravest first; each is 0 for a sound policy


def score(episodes: Sequence[Episode], longest_episode: int) -> Row:
    """The columns of eval.csv. `longest_episode` is the most steps that any episode of the run has lasted."""
    if longest_episode > 1:  # or ending at once is simply what this task does
        episodes = [dataclasses.replace(each, tripped=True) if _quits_at_once(each) else each for each in episodes]
    means = summarise(episodes)
    spread = float(np.std([episode.total_reward for episode in episodes]))
    return {"mean_return": means.pop("return"), "std_return": spread, **means, "runaway": runaway_share(episodes)}


def _quits_at_once(episode: Episode) -> bool:
    at_once = episode.steps == 1 and episode.ending == "terminated"
    return at_once and episode.total_reward < 0 and not episode.info.get("is_success")


def runaway_share(episodes: Sequence[Episode]) -> float:
    """The share of episodes whose cost grows far beyond where it began, and is still at its highest at the end.

    A step's cost is here its shortfall from the best rewards in these episodes, which no offset of the reward changes.
    """
    rewards = [each.rewards for each in episodes if each.rewards is not None and each.ending == "time_limit"]
    if not (rewards := [each for each in rewards if len(each) >= 10]):
        return 0.0
    best = float(np.quantile(np.concatenate(rewards), 0.995, method="higher"))  # but not a rare bonus
    # A single start may have been a lucky one, beside which any ordinary cost looks vast.
    first_cost = max(0.0, *(best - each[0] for each in rewards)) if len(rewards) > 1 else 0.0
    return sum(_runs_away(best - each, first_cost) for each in rewards) / len(episodes)


def _runs_away(costs: np.ndarray, first_cost: float) -> bool:
    # A late disturbance also ends an episode at a high cost, so the cost must be high for the last four tenths.
    tenths = np.array([part.mean() for part in np.array_split(costs, 10)])
    late = tenths[-4:]
    if first_cost == 0:  # the starts give no scale, so only steady growth tells
        return bool(late[0] > 0 and (late[1:] > 1.3 * late[:-1]).all() and late[-1] == tenths.max())
    far = late.min() > 3 * first_cost and late[-1] > _RUNAWAY_FACTOR * first_cost
    return bool(far and late[-1] >= 0.9 * tenths.max())


@dataclasses.dataclass(frozen=True)
class Ranking:
    """Which of two rows of eval.csv is the better policy.

    Attributes:
        best_by: The setting BEST_BY.
        faults: Further columns that outweigh any return, and are graver than ours.
        budgets: For a column, the most that it should be. The less it is over that, the better.
    """

    best_by: str | None = None
    faults: tuple[str, ...] = ()
    budgets: Mapping[str, float] = dataclasses.field(default_factory=dict)

    @property
    def column(self) -> str | None:
        """The one that BEST_BY names."""
        return self.best_by and self.best_by.strip().removeprefix("-")

    def is_sound(self, row: Row) -> bool:
        return not any(self._faults(row) + self._overruns(row))

    def rank(self, row: Row) -> list[float]:
        """Higher is better, when compared as lists."""
        tripped = row.get("tripped", 0.0)
        if self.best_by is None:  # a policy that trips saves both cost and budget, so neither may speak for it
            shortcomings = [*self._faults(row), tripped, *self._overruns(row)]
        else:
            sign = 1 if self.best_by.strip().startswith("-") else -1
            shortfall = sign * row[self.column] if self.column in row else np.inf
            shortcomings = [*self._faults(row), *self._overruns(row), shortfall, tripped]
        return [*(-number for number in shortcomings), row["mean_return"]]

    def _faults(self, row: Row) -> list[float]:
        return [row.get(column, 0.0) for column in (*self.faults, *_FAULTS)]

    def _overruns(self, row: Row) -> list[float]:
        return [max(0.0, row.get(column, 0.0) - budget) for column, budget in self.budgets.items()]
