"""How agents turn the actor's outputs into exploring actions."""

import abc
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from d4pg.acting.actors import LawActor
from d4pg.acting.jobs import Collect
from d4pg.acting.runner import Step
from d4pg.config.settings import Settings
from d4pg.errors import PartFailed, Refusal
from d4pg.policy.actions import Actions
from d4pg.policy.network import Network

# Pushing one way for a while reaches states that jitter never does. But it also topples a body with many joints, and
# a learner that sees little else learns to crawl. So the correlation fades quickly with the number of actuators,
# and only one episode in this many has any.
_CORRELATED_EVERY, _CORRELATED_EVERY_IN_WARMUP = 4, 2
_MOST_GAIN_ON_A_CORRECTION = 2.5  # a small correction's noise would otherwise barely move the plant
# For this long a controller is asked what it would do in the states that the policy reaches, as in DAgger.
_ADVISED_UPDATES = 7500
_PATIENCE = 50  # steps at the lowest reward, after which bursts begin
_BURST_CHANCE = 0.2  # at each such step between two bursts
_LONGEST_BURST = 30  # steps
_MEAN_REVERSION = 0.15  # of DDPG's noise, at each step


def noise_share(settings: Settings, episodes_per_agent: float, progress: float) -> float:
    """How much of NOISE_SCALE is left, when this share of the budget is spent."""
    decayed = max(settings.NOISE_FLOOR, settings.NOISE_DECAY**episodes_per_agent)
    return decayed * between(1, settings.NOISE_END, progress)


def between(start: float, end: float, progress: float) -> float:
    """Linear interpolation as `progress` goes from 0 to 1. Every schedule uses it."""
    return start + (end - start) * progress


class Exploration(abc.ABC):
    """Chooses the actions of an agent's environments: [environments, actions], in half ranges or one-hot."""

    def reset(self, indices: np.ndarray) -> None:  # noqa: B027
        """These environments begin an episode."""

    def observe(self, step: Step) -> None:  # noqa: B027
        """The environments have taken this step."""

    @abc.abstractmethod
    def warm_up(self, observations: np.ndarray) -> np.ndarray:
        """Actions from no network."""

    @abc.abstractmethod
    def act(self, outputs: np.ndarray, observations: np.ndarray, network: Network, job: Collect) -> np.ndarray:
        """Actions from the last layer of the network's actor."""


class ExploringActor(LawActor):
    """The job's network with exploration, or the warm-up's actions if it has none.

    Attributes:
        outputs: [count, size]: the network's logits or means at the latest step.
        memory_before: its recurrent state before that step.
    """

    def __init__(self, exploration: Exploration, count: int, memory_size: int) -> None:
        self.exploration = exploration
        self._memory = self.memory_before = np.zeros((count, memory_size), np.float32)
        self.outputs: np.ndarray | None = None

    def take_job(self, job: Collect, network: Network | None) -> None:
        self._job = job
        self._network = network
        self.outputs = None

    def wants_advice(self) -> bool:
        return self._job.warm_up or self._job.updates <= _ADVISED_UPDATES

    def start(self, indices: np.ndarray, positions: np.ndarray) -> None:
        super().start(indices, positions)
        self._memory[indices] = 0
        self.exploration.reset(indices)

    def choose(self, observations: np.ndarray) -> np.ndarray:
        if (network := self._network) is None:
            return self.exploration.warm_up(observations)
        self.memory_before = self._memory
        features, self._memory = network.features(observations, self._memory)
        self.outputs = network.outputs(features, observations)
        return self.exploration.act(self.outputs, observations, network, self._job)


class Noise(Exploration):
    """Gaussian noise, and now and then a random choice. Each episode draws a scale of its own."""

    def __init__(self, settings: Settings, agent: int, actions: Actions, rng: np.random.Generator) -> None:
        self._rng = rng
        self._actions = actions
        self._has_controller = settings.CONTROLLER is not None
        agents, count = settings.agents, settings.envs_per_agent
        self._median_scale = settings.NOISE_SCALE * min(1 / (actions.residual or 1), _MOST_GAIN_ON_A_CORRECTION)
        self._spread = settings.NOISE_SPREAD
        self._scales = np.full((count, 1), self._median_scale, np.float32)
        self._noise = rng.standard_normal((count, actions.size), np.float32)
        self._correlation = np.float32(settings.NOISE_CORRELATION ** (actions.numbers**2))
        # Each environment counts its episodes from another number, so that they take turns at correlated noise.
        self._episodes = np.arange(agent, agents * count, agents)[:, None] - 1
        self._filters: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # they change only as an episode begins

    def reset(self, indices: np.ndarray) -> None:
        self._episodes[indices] += 1
        self._scales[indices] = self._median_scale * self._spread ** self._rng.uniform(
            -1, 1, self._episodes[indices].shape
        )
        self._filters.clear()

    def warm_up(self, observations: np.ndarray) -> np.ndarray:
        if self._has_controller:
            return self._perturb(self._actions.asking_for(observations["suggestion"], observations), observations, 1)
        # White noise comes out close to uniform, and correlated noise close to the bounds.
        _, fresh_weight = self._filter(_CORRELATED_EVERY_IN_WARMUP)
        noise = 0.8 * self._advance(_CORRELATED_EVERY_IN_WARMUP) / fresh_weight
        noise = np.where(self._actions.allowed(observations), noise, -np.inf)
        return self._actions.by_head(lambda head, own: head.greedy(own, True), noise)

    def act(self, outputs: np.ndarray, observations: np.ndarray, network: Network, job: Collect) -> np.ndarray:
        return self._perturb(network.greedy(outputs), observations, job.noise_share)

    def _perturb(self, actions: np.ndarray, observations: np.ndarray, share: float) -> np.ndarray:
        noise, scales = self._advance(_CORRELATED_EVERY), share * self._scales
        allowed = observations["mask"] if self._actions.choices else noise  # which no continuous head looks at
        return self._actions.by_head(lambda head, a, n, m: head.perturb(a, n, scales, m), actions, noise, allowed)

    def _filter(self, every: int) -> tuple[np.ndarray, np.ndarray]:
        """The weights of the last noise and of a fresh draw, if one episode in `every` has correlated noise."""
        if every not in self._filters:
            correlation = self._correlation * (self._episodes % every == 0)
            self._filters[every] = correlation, np.sqrt(1 - correlation**2)
        return self._filters[every]

    def _advance(self, every: int) -> np.ndarray:
        correlation, fresh_weight = self._filter(every)
        fresh = self._rng.standard_normal(self._noise.shape, np.float32)
        self._noise = correlation * self._noise + fresh_weight * fresh
        return self._noise


class NoiseWithBursts(Noise):
    """Where the reward gives no hint, noise is interrupted by bursts: a random action, held for a random time.

    With a sparse reward, a policy comes to rest wherever its critic is too hopeful, and noise does not move it away.
    Bursts, which follow Dabney, Ostrovski and Barreto (2021), do. They would also topple a body or upset a plant, so
    they come only while the reward has long been at its lowest. Every other episode has none, so that a policy which
    needs long to reach a reward gets its turn.
    """

    def __init__(self, settings: Settings, agent: int, actions: Actions, rng: np.random.Generator) -> None:
        super().__init__(settings, agent, actions, rng)
        count = settings.envs_per_agent
        self._lowest_reward = math.inf
        self._steps_at_lowest = [0] * count
        self._burst_steps_left = [0] * count
        self._burst_actions = np.zeros((count, actions.size), np.float32)

    def reset(self, indices: np.ndarray) -> None:
        super().reset(indices)
        for index in indices.tolist():
            self._steps_at_lowest[index] = 0

    def observe(self, step: Step) -> None:
        for index in step.valid.nonzero()[0].tolist():
            reward = step.learning_rewards.item(index)
            self._steps_at_lowest[index] = self._steps_at_lowest[index] + 1 if reward == self._lowest_reward else 0
            self._lowest_reward = min(self._lowest_reward, reward)
        # Rewards of zero follow a termination, so a constant reward for staying alive is not the lowest.
        if any(episode.ending == "terminated" for episode in step.episodes.values()):
            self._lowest_reward = min(self._lowest_reward, 0.0)

    def act(self, outputs: np.ndarray, observations: np.ndarray, network: Network, job: Collect) -> np.ndarray:
        actions = super().act(outputs, observations, network, job)
        for index, waited in enumerate(self._steps_at_lowest):
            if waited < _PATIENCE or self._episodes[index, 0] % 2 == 0:
                self._burst_steps_left[index] = 0
                continue
            if not self._burst_steps_left[index] and self._rng.random() < _BURST_CHANCE:
                self._burst_steps_left[index] = round(_LONGEST_BURST ** self._rng.random())
                self._burst_actions[index] = self._rng.uniform(-1, 1, self._actions.size)
            if self._burst_steps_left[index]:
                self._burst_steps_left[index] -= 1
                actions[index] = self._burst_actions[index]
        return actions


class Sampling(Exploration):
    """Draws from a stochastic policy's own distribution."""

    def __init__(self, actions: Actions, rng: np.random.Generator) -> None:
        self._actions = actions
        self._rng = rng

    def warm_up(self, observations: np.ndarray) -> np.ndarray:
        return self._actions.random(observations, self._rng)

    def act(self, outputs: np.ndarray, observations: np.ndarray, network: Network, job: Collect) -> np.ndarray:
        return network.sample(outputs, self._rng)


class Plugged(Exploration):
    """An object in the form that EXPLORATION has. It takes over from `usual` after the warm-up."""

    def __init__(self, explorer: Any, usual: Exploration) -> None:
        self._explorer = explorer
        self._usual = usual
        self._has_started = False

    @classmethod
    def of(cls, kind: Callable[..., Any], rng: np.random.Generator, usual: Exploration) -> "Plugged":
        explorer = _users(kind, rng)
        if not (hasattr(explorer, "explore") or hasattr(explorer, "sample")):
            raise Refusal(f"EXPLORATION's {type(explorer).__name__} needs a method explore(actions, progress).")
        return cls(explorer, usual)

    def reset(self, indices: np.ndarray) -> None:
        if not self._has_started:
            self._usual.reset(indices)
        elif hasattr(self._explorer, "reset"):
            _users(self._explorer.reset, indices)

    def warm_up(self, observations: np.ndarray) -> np.ndarray:
        return self._usual.warm_up(observations)

    def act(self, outputs: np.ndarray, observations: np.ndarray, network: Network, job: Collect) -> np.ndarray:
        if not self._has_started:
            self._has_started = True
            self.reset(np.arange(len(outputs)))
        if hasattr(self._explorer, "explore"):
            chosen = _users(self._explorer.explore, network.greedy(outputs), job.progress)
        else:
            chosen = _users(self._explorer.sample, outputs)
        shape = (len(outputs), network.actions.size)
        if np.shape(chosen) != shape or not np.isfinite(chosen).all():
            raise Refusal(f"EXPLORATION returned {chosen!r:.80}. Return an array of finite numbers, of shape {shape}.")
        return network.actions.best_allowed(np.asarray(chosen, np.float32), network.actions.allowed(observations))


class OrnsteinUhlenbeck:
    """DDPG's noise, which drifts by `scale` at each step and is drawn back to zero. It has the form of EXPLORATION."""

    def __init__(self, rng: np.random.Generator, scale: float) -> None:
        self._rng = rng
        self._scale = scale
        self._noise: np.ndarray | None = None

    def reset(self, indices: np.ndarray) -> None:
        if self._noise is not None:
            self._noise[indices] = 0

    def explore(self, actions: np.ndarray, progress: float) -> np.ndarray:
        kept = 0 if self._noise is None else (1 - _MEAN_REVERSION) * self._noise
        self._noise = kept + self._scale * self._rng.standard_normal(actions.shape)
        return actions + self._noise


def _users(function: Callable[..., Any], *arguments: object) -> Any:
    """Calls the user's code. A new worker would fail in the same way, so an error ends the run."""
    try:
        return function(*arguments)
    except Exception as error:
        raise PartFailed("EXPLORATION raised an exception:") from error
