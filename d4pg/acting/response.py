"""The closed loop's impulse response: the same episode is played twice, once with one action disturbed."""

from dataclasses import dataclass

import numpy as np

from d4pg.acting.actors import PolicyActor
from d4pg.acting.episodes import play
from d4pg.acting.jobs import Work
from d4pg.acting.runner import Step
from d4pg.envs.scenario import Scenario
from d4pg.envs.simulator import Simulators
from d4pg.policy.actions import Actions
from d4pg.policy.network import Network

_IMPULSE = 0.2  # in half ranges


@dataclass(frozen=True)
class ImpulseTest:
    """A job for the evaluator, whose result is a response for each seed whose episode repeats itself.

    A response is the distance between the two episodes' newest frames, in standard deviations, after each step from
    the disturbed one on. Where the frames stay the same, it is the distance between the rewards.
    """

    seeds: tuple[int, ...]
    steps: int  # for which each episode is followed

    def run(self, simulators: Simulators, network: Network | None) -> Work:
        assert network is not None
        responses = []
        for seed in self.seeds:
            rng = np.random.default_rng(seed)
            undisturbed = yield from self._follow(simulators, PolicyActor(network), seed)
            at = int(rng.integers(1 + len(undisturbed) // 8))
            disturbed = yield from self._follow(simulators, _Disturbed(network, at, rng), seed)
            shared = min(len(undisturbed), len(disturbed))
            # Row i + 1 is what step i led to, so up to row `at` the two must agree.
            if shared > at + 1 and np.allclose(undisturbed[: at + 1], disturbed[: at + 1], atol=1e-4):
                gaps = np.abs(undisturbed[at + 1 : shared] - disturbed[at + 1 : shared])
                frame_gaps, reward_gaps = np.linalg.norm(gaps[:, :-1], axis=1), gaps[:, -1]
                responses.append(frame_gaps if frame_gaps.any() else reward_gaps)
        return responses

    def _follow(self, simulators: Simulators, actor: PolicyActor, seed: int) -> Work:
        """Returns a row for the start and for each step: the normalised frame, and then the reward."""
        rows: list[np.ndarray] = []

        def frame(observations: np.ndarray) -> np.ndarray:
            encoders, normalisers = simulators.task.observer.encoders, actor.network.normalisers
            # The newest of a stack of frames comes last.
            parts = [
                normalisers[name](observations[name][0])[..., -encoder.shape[-1] :]
                for name, encoder in encoders.items()
            ]
            return np.concatenate([part.ravel() for part in parts])

        def watch(step: Step) -> None:
            if not rows:
                rows.append(np.append(frame(step.observations), 0))
            if step.valid[0]:
                rows.append(np.append(frame(step.next_observations), step.rewards[0]))

        yield from play(simulators, actor, [Scenario(seed)], most_steps=self.steps, watch=watch)
        return np.array(rows)


class _Disturbed(PolicyActor):
    """The policy, with another action at step `at`."""

    def __init__(self, network: Network, at: int, rng: np.random.Generator) -> None:
        super().__init__(network)
        self._steps_left, self._rng = at, rng

    def choose(self, observations: np.ndarray) -> np.ndarray:
        chosen = super().choose(observations)
        if self._steps_left == 0:
            chosen[:1] = _another(chosen[:1], observations[:1], self.network.actions, self._rng)
        self._steps_left -= 1
        return chosen


def _another(chosen: np.ndarray, observations: np.ndarray, actions: Actions, rng: np.random.Generator) -> np.ndarray:
    """Continuous numbers move by the impulse, away from a near bound. Each choice takes another allowed option."""
    moved = chosen - _IMPULSE * np.sign(chosen + _IMPULSE * rng.uniform(-1, 1, chosen.shape))
    options = actions.best_allowed(rng.random(chosen.shape) - chosen, actions.allowed(observations))
    return np.where(actions.is_continuous, moved, options)
