"""Robust running statistics of observations and rewards, which give the normaliser and the critic's support."""

import dataclasses
from dataclasses import dataclass, field

import numpy as np

from d4pg.files import Json
from d4pg.policy.network import Normaliser
from d4pg.policy.task import Observer
from d4pg.replay.transitions import Rollout

_SAMPLE_SIZE = 1024
_TAIL = 0.01  # the share of the sample, on each side, that does not count towards the usual range
_REACH = 3.0  # the bounds lie this many usual ranges outside it
_ABSURD = 300.0  # usual ranges; a crash's penalty is rarely further out
_ABSURD_AT_REST = 1e5  # in the signal's own unit, for a signal that has no usual range to judge by
CLIP = 10.0  # standard deviations, beyond which a network's input saturates


class UsualRange:
    """The central 98% of each column of a stream, from a uniform sample of all its rows (reservoir sampling)."""

    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)
        self._sample: np.ndarray | None = None
        self._rows_seen = self._rows_at_last_fit = 0
        self.low = self.high = np.zeros(0)
        self._rests_at_zero = np.zeros(0, bool)

    def add(self, rows: np.ndarray) -> None:
        """`rows` is [at least one, columns]."""
        if self._sample is None:
            self._sample = np.zeros((_SAMPLE_SIZE, rows.shape[1]))
        numbers = self._rows_seen + np.arange(len(rows))
        slots = np.where(numbers < _SAMPLE_SIZE, numbers, self._rng.integers(numbers + 1))
        self._sample[slots[slots < _SAMPLE_SIZE]] = rows[slots < _SAMPLE_SIZE]
        self._rows_seen += len(rows)
        if self._rows_seen >= (1 + _TAIL) * self._rows_at_last_fit:  # fewer new rows cannot move a quantile far
            self._rows_at_last_fit = self._rows_seen
            ordered = np.sort(self._sample[: self._rows_seen], axis=0)
            left_out = min(int(_TAIL * len(ordered)) + 1, (len(ordered) - 1) // 2)
            self.low, self.high = ordered[left_out], ordered[-1 - left_out]
            self._rests_at_zero = (ordered == 0).mean(0) > 0.5

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and the highest value of each column that statistics take as it is."""
        reach = _REACH * self._width()
        return self.low - reach, self.high + reach

    def absurd(self, rows: np.ndarray) -> np.ndarray:
        """Which values are so far out that the user should hear of them, [rows, columns].

        A signal that is mostly zero, such as a contact force, gives no hint of how large its other values may be.
        """
        reach = np.maximum(_ABSURD * self._width(), _ABSURD_AT_REST * self._rests_at_zero)
        return (rows < self.low - reach) | (rows > self.high + reach)

    def _width(self) -> np.ndarray:
        """A column that is nearly always constant, such as a contact flag, has its own size or 1 as its width."""
        return np.where(self.high > self.low, self.high - self.low, np.maximum(np.abs(self.low), 1))


class RecurringExtremes:
    """The lowest and the highest value that a stream has reached three times.

    A trip's cost or a goal's reward may be too rare for any quantile, but it recurs, which a glitch seldom does.
    """

    _TIMES = 3

    def __init__(self) -> None:
        self._lowest, self._highest = np.full(self._TIMES, np.inf), np.full(self._TIMES, -np.inf)

    def add(self, values: np.ndarray) -> None:
        self._lowest = np.sort(np.append(self._lowest, values))[: self._TIMES]
        self._highest = np.sort(np.append(self._highest, values))[-self._TIMES :]

    def bounds(self) -> tuple[float, float]:
        return float(self._lowest[-1]), float(self._highest[0])


@dataclass(frozen=True)
class Moments:
    """The mean and the variance of each column, in a form that can be added up (Chan, Golub and LeVeque 1979)."""

    count: int = 0
    mean: np.ndarray = field(default_factory=lambda: np.zeros(1))
    squares: np.ndarray = field(default_factory=lambda: np.zeros(1))  # summed squared distance from the mean

    @classmethod
    def of(cls, samples: np.ndarray) -> "Moments":
        """`samples` is [rows, columns]."""
        samples = samples.astype(np.float64)
        mean = samples.sum(0) / max(1, len(samples))
        return cls(len(samples), mean, np.square(samples - mean).sum(0))

    @classmethod
    def giving(cls, mean: np.ndarray, inverse_deviation: np.ndarray, count: int) -> "Moments":
        """The moments of `count` rows that would give a normaliser with this mean and scale."""
        scale = inverse_deviation.astype(np.float64)
        return cls(count, mean.astype(np.float64), np.divide(count, scale**2, out=0 * scale, where=scale > 0))

    def __add__(self, other: "Moments") -> "Moments":
        if not (self.count and other.count):
            return self if self.count else other
        count, gap = self.count + other.count, other.mean - self.mean
        share = other.count / count
        return Moments(count, self.mean + gap * share, self.squares + other.squares + gap**2 * self.count * share)

    def weighing_at_most(self, count: int) -> "Moments":
        """The same mean and variance, as if from no more than `count` rows."""
        return self if self.count <= count else Moments(count, self.mean, self.squares * count / self.count)

    def about_zero(self) -> "Moments":
        """The moments about zero instead of the mean, so that the deviation is the root mean square."""
        return Moments(self.count, np.zeros_like(self.mean), self.squares + self.count * np.square(self.mean))

    def inverse_deviation(self) -> np.ndarray:
        """Zero for a column that has never varied. There is no epsilon, which would depend on the units."""
        deviation = np.sqrt(self.squares / max(1, self.count))
        varies = deviation > np.maximum(1e-9 * np.abs(self.mean), 1e-18)
        return np.divide(1, deviation, out=np.zeros_like(deviation), where=varies)

    def to_json(self) -> list:
        return [self.count, self.mean.tolist(), self.squares.tolist()]

    @classmethod
    def from_json(cls, stored: list) -> "Moments":
        count, mean, squares = stored
        return cls(count, np.array(mean), np.array(squares))

    def normaliser(self) -> Normaliser:
        return Normaliser(*(np.array(part, np.float32) for part in (self.mean, self.inverse_deviation(), CLIP)))


@dataclass(frozen=True)
class Span:
    """An interval, empty at first. The sum of two is the smallest that covers both."""

    lowest: float = np.inf
    highest: float = -np.inf

    @classmethod
    def of(cls, samples: np.ndarray) -> "Span":
        return cls(float(samples.min(initial=np.inf)), float(samples.max(initial=-np.inf)))

    def __add__(self, other: "Span") -> "Span":
        return Span(min(self.lowest, other.lowest), max(self.highest, other.highest))

    @property
    def with_zero(self) -> "Span":
        return self + Span(0.0, 0.0)

    @property
    def width(self) -> float:
        return max(0.0, self.highest - self.lowest)


class RunningReturns:
    """G = discount * G + reward, which shows the scale of values. Like a value, it goes on through a time limit."""

    def __init__(self) -> None:
        self._carried: np.ndarray | float = 0.0  # each column's G, from one rollout to the next

    def __call__(self, rollout: Rollout, discount: float) -> np.ndarray:
        """G after each step, [steps, environments]."""
        returns = np.where(rollout.valid, rollout.rewards, 0).astype(np.float64)
        factors, continues = np.where(rollout.valid, discount, 1.0), ~rollout.terminated
        if returns.shape[1] == 1:  # plain floats are ten times as fast as rows of one
            carried, column = float(np.sum(self._carried)), []
            steps = zip(returns[:, 0].tolist(), factors[:, 0].tolist(), continues[:, 0].tolist(), strict=True)
            for reward, factor, goes_on in steps:
                column.append(factor * carried + reward)
                carried = column[-1] * goes_on
            self._carried = carried
            return np.array(column).reshape(returns.shape)
        for row, factor, goes_on in zip(returns, factors, continues, strict=True):
            row += factor * self._carried
            self._carried = row * goes_on
        return returns


@dataclass(frozen=True)
class Statistics:
    """What a `RolloutStatistics` makes of some steps. The sum of two is that of all their steps."""

    observations: dict[str, Moments] = field(default_factory=dict)  # by field
    rewards: Moments = field(default_factory=Moments)
    returns: Moments = field(default_factory=Moments)  # of the running return
    reward_span: Span = Span()
    return_span: Span = Span()
    terminations: int = 0

    def __add__(self, other: "Statistics") -> "Statistics":
        fields = {**self.observations, **other.observations}
        return Statistics(
            observations={
                name: self.observations.get(name, Moments()) + other.observations.get(name, Moments())
                for name in fields
            },
            rewards=self.rewards + other.rewards,
            returns=self.returns + other.returns,
            reward_span=self.reward_span + other.reward_span,
            return_span=self.return_span + other.return_span,
            terminations=self.terminations + other.terminations,
        )

    def reward_unit(self) -> float:
        """The rewards' standard deviation, or their size if they have never varied. Penalties are measured in it."""
        inverse = float(self.rewards.inverse_deviation()[0])
        return 1 / inverse if inverse else abs(float(self.rewards.mean[0])) or 1.0

    def reward_scale(self) -> float:
        """The factor on rewards that brings discounted returns to a spread of about 1."""
        span = self.return_span.with_zero
        largest = max(-span.lowest, span.highest)
        return float(self.returns.inverse_deviation()[0]) or (1 / largest if largest else 1.0)

    def to_json(self) -> Json:
        observations = {name: moments.to_json() for name, moments in self.observations.items()}
        converted = {"observations": observations, "rewards": self.rewards.to_json(), "returns": self.returns.to_json()}
        return dataclasses.asdict(self) | converted

    @classmethod
    def from_json(cls, stored: Json) -> "Statistics":
        return cls(
            observations={name: Moments.from_json(parts) for name, parts in stored["observations"].items()},
            rewards=Moments.from_json(stored["rewards"]),
            returns=Moments.from_json(stored["returns"]),
            reward_span=Span(**stored["reward_span"]),
            return_span=Span(**stored["return_span"]),
            terminations=stored["terminations"],
        )


class RolloutStatistics:
    """Summarises the rollouts of one agent, or of the logs. `source` names it in warnings."""

    def __init__(self, observer: Observer, source: str) -> None:
        self._observer, self._source = observer, source
        self._observation_ranges = {name: UsualRange() for name in observer.measured}
        self._reward_range, self._reward_extremes = UsualRange(), RecurringExtremes()
        self._running_returns = RunningReturns()
        self._steps = 0

    def __call__(self, rollout: Rollout, discount: float) -> tuple[Statistics, list[str]]:
        """The statistics of the rollout's valid steps, and the warnings. The rollout is left as it is."""
        if not rollout.valid.any():
            return Statistics(), []
        observations, warnings = {}, []
        for name, usual in self._observation_ranges.items():
            rows = rollout.observations[name][rollout.valid]
            usual.add(rows)
            observations[name] = Moments.of(np.clip(rows, *usual.bounds()))
            if name in self._observer.vectors:  # the other fields are computed from these
                warnings += self._warnings(self._observer.vectors[name].names(), rows, usual)
        rewards = rollout.rewards[rollout.valid]
        self._reward_range.add(rewards[:, None])
        self._reward_extremes.add(rewards)
        # A large reward as an episode terminates, or one that recurs, is how tasks pay for success and failure.
        intended = rollout.terminated[rollout.valid] | (rewards == np.clip(rewards, *self._reward_bounds()))
        unexplained = np.where(intended, np.nan, rewards)
        warnings += self._warnings(["the reward"], unexplained[:, None], self._reward_range)
        self._steps += len(rewards)

        winsorised = dataclasses.replace(rollout, rewards=np.clip(rollout.rewards, *self._reward_bounds()))
        rewards = winsorised.rewards[rollout.valid]
        returns = self._running_returns(winsorised, discount)[rollout.valid]
        statistics = Statistics(
            observations=observations,
            rewards=Moments.of(rewards[:, None]),
            returns=Moments.of(returns[:, None]),
            reward_span=Span.of(rewards),
            return_span=Span.of(returns),
            terminations=int(rollout.terminated.sum()),
        )
        return statistics, warnings

    def _reward_bounds(self) -> tuple[float, float]:
        (low, high), (lowest, highest) = self._reward_range.bounds(), self._reward_extremes.bounds()
        return min(float(low[0]), lowest), max(float(high[0]), highest)

    def _warnings(self, names: list[str], rows: np.ndarray, usual: UsualRange) -> list[str]:
        """A warning for the first absurd value, if there is one. A stack of frames repeats `names`."""
        for row, column in np.argwhere(usual.absurd(rows))[:1]:
            return [
                f"{self._source}, step {self._steps + row + 1}: {names[column % len(names)]} is "
                f"{rows[row, column]:.4g}, an outlier beside the usual {usual.low[column]:.4g} to "
                f"{usual.high[column]:.4g}. It is stored as it is, and has little weight in the statistics."
            ]
        return []
