"""A run's networks and replay, for a notebook or a callback to look into."""

import os
from typing import TYPE_CHECKING, Any

import numpy as np

from d4pg.acting.agent import extra_shapes
from d4pg.algorithms.algorithm import learner_threads
from d4pg.algorithms.builtin import algorithm
from d4pg.config.settings import Settings
from d4pg.config.values import check_values
from d4pg.errors import Refusal
from d4pg.files import from_json, user_path
from d4pg.networks import startup
from d4pg.policy.law import ControlLaw
from d4pg.policy.network import Network
from d4pg.policy.spaces import Box, Leaf, assemble, leaves, part_at
from d4pg.policy.task import Task
from d4pg.storage import checkpoints
from d4pg.training.resuming import ARCHITECTURE, CODE_SETTINGS, checkpoints_of, names_code, refuse_missing_code

if TYPE_CHECKING:
    from d4pg.algorithms.learner import BaseLearner


class TrainedAgent:
    """Observations and actions are batches in the simulator's units: arrays, or dicts or tuples of them.

    Each observation is taken as the first of an episode, so a policy with memory starts without any.

    Attributes:
        actor, critic: The Keras models behind the saved policy. They take normalised observations.
    """

    def __init__(self, learner: "BaseLearner") -> None:
        self._learner = learner
        self._task = learner.task
        models = learner.keras_models()
        self.actor = models["actor"]
        self.critic = models["critic"]

    def act(self, observations: Any) -> Any:
        """The actions, with no noise."""
        network, encoded = self._learner.policy_network(), self._encode(observations)
        actions, _ = network.act(encoded, network.blank_memory(len(encoded)))
        return self._to_simulator(actions, encoded)

    def q(self, observations: Any, actions: Any) -> np.ndarray:
        """The critic's expected discounted return of each action, [B], in the reward's units."""
        network = self._learner.network_with_critic()
        return network.value(*self._critic_inputs(network, observations, actions))

    def distribution(self, observations: Any, actions: Any) -> tuple[np.ndarray, np.ndarray]:
        """The returns that the critic tells apart, [A], and each action's probabilities of them, [B, A]."""
        network = self._learner.network_with_critic()
        found = network.return_distribution(*self._critic_inputs(network, observations, actions))
        if found is None:
            raise Refusal(
                'This critic gives only a mean, which is `q`. For more, use CRITIC="categorical" or "quantile".'
            )
        return (found[0][0].copy(), found[1]) if network.support is not None else _on_shared_atoms(*found)

    @property
    def replay(self) -> dict[str, Any]:
        """The replay's steps, oldest first: observations, actions, rewards, next_observations and terminated."""
        replay = self._learner.replay
        if replay is None or not self._learner.schedule.off_policy:
            raise Refusal("Only D4PG and its forms keep a replay of transitions.")
        rows = replay.rows(replay.oldest_first())
        rows = rows[replay.kept(rows["observations"])]
        return {
            "observations": self._decode(replay.unpack(rows["observations"])),
            "actions": self._to_simulator(rows["actions"], rows["observations"]),
            "rewards": rows["rewards"][:, 0] / self._task.reward_gain,
            "next_observations": self._decode(replay.unpack(rows["next_observations"])),
            "terminated": rows["terminated"] & (rows["steps"] == 1),
        }

    def _encode(self, observations: Any) -> np.ndarray:
        task = self._task
        if task.preprocessing.residual is not None and task.preprocessing.pid is None:
            raise Refusal(
                "This policy corrects your own controller. Run it with d4pg.load_policy(run, controller=...)."
            )
        place, leaf = next(leaves(task.observation_space))
        shape = np.shape(part_at(observations, place))
        if len(shape) != len(leaf.shape) + 1:
            raise Refusal(f"Give a batch of observations of {task.observation_space}. For one, write [observation].")
        return ControlLaw(task, shape[0]).observe(task.observer.encode(observations, shape[:1]))

    def _critic_inputs(self, network: Network, observations: Any, actions: Any) -> tuple[np.ndarray, ...]:
        encoded, own = self._encode(observations), self._task.actions
        try:
            parts = [np.asarray(part_at(actions, place), float).reshape(len(encoded), -1) for place in own.places]
            numbers = np.hstack(parts).reshape(len(encoded), own.numbers)
        except (LookupError, TypeError, ValueError):
            raise Refusal(f"Give one action of {own.space} for each of the {len(encoded)} observations.") from None
        features, _ = network.features(encoded, network.blank_memory(len(encoded)))
        return features, encoded, own.asking_for(own.from_numbers(numbers), encoded).astype(np.float32)

    def _to_simulator(self, actions: np.ndarray, encoded: np.ndarray) -> Any:
        own = self._task.actions
        return assemble(own.space, iter(own.numbers_to_leaves(own.to_numbers(own.map(actions, encoded)))))

    def _decode(self, fields: dict[str, np.ndarray]) -> Any:
        """The reverse of encoding, for the newest of any stacked frames. Images stay as the networks see them."""
        observer = self._task.observer
        parts = {camera.place: fields[name][..., -camera.shape[-1] :] for name, camera in observer.cameras.items()}
        for name, vector in observer.vectors.items():
            ends = np.cumsum([leaf.width for _, leaf in vector.parts])[:-1]
            numbers = np.split(fields[name][:, -vector.shape[0] :], ends, -1)
            parts |= {place: _as_leaf(own, leaf) for (place, leaf), own in zip(vector.parts, numbers, strict=True)}
        space = self._task.observation_space
        return assemble(space, (parts.get(place) for place, _ in leaves(space)))


def _as_leaf(numbers: np.ndarray, leaf: Leaf) -> np.ndarray:
    if not isinstance(leaf, Box):
        one_hots = np.split(numbers, np.cumsum(leaf.counts)[:-1], -1)
        numbers = np.stack([one_hot.argmax(-1) for one_hot in one_hots], -1) + leaf.starts
    return numbers.reshape(len(numbers), *leaf.shape).astype(leaf.dtype)


def _on_shared_atoms(returns: np.ndarray, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Moves each row's quantiles onto one set of evenly spaced atoms, which keeps its mean."""
    atoms, spacing = np.linspace(returns.min(), returns.max() + 1e-9, returns.shape[1], retstep=True)
    shares = np.maximum(0, 1 - np.abs(returns[:, :, None] - atoms) / spacing)
    return atoms, np.einsum("bq,bqa->ba", probabilities, shares)


def load_agent(run_or_checkpoint: str | os.PathLike[str], **code: object) -> TrainedAgent:
    """Loads a checkpoint, or the newest of a run's folder. It needs TensorFlow, and not the simulator.

    A file holds no code, so give ALGO, CRITIC, ACTOR_NETWORK or CRITIC_NETWORK again if the run had your own.
    """
    path = user_path(run_or_checkpoint)
    files = [path] if path.is_file() else checkpoints_of(path) or checkpoints.listed(path)
    if not files:
        raise Refusal(f"There is no checkpoint at {path}. Give a run's folder, or a file from its checkpoints.")
    checkpoint = checkpoints.newest_undamaged(files)
    with checkpoint.archive:
        with checkpoint.archive.reading():
            stored = from_json(checkpoint.header.settings, lost=lambda type_name: None)
            task = Task.from_json(checkpoint.header.task)
        architecture = {name: stored.get(name) for name in ARCHITECTURE}
        refuse_missing_code(architecture, code, "The checkpoint", checkpoint.header.given)
        # Losses and callbacks are not needed here, and a name in a file is never imported.
        shaping = {name: value for name, value in stored.items() if name not in CODE_SETTINGS or not names_code(value)}
        defaults = algorithm(code.get("ALGO", stored["ALGO"])).defaults
        settings = Settings(**check_values(Settings, {**defaults, **shaping, **code}))
        startup.start(learner_threads(settings, task))
        learner = algorithm(settings.ALGO).make_learner(settings, task, extra_shapes(task, ()))
        with checkpoint.archive.reading():
            learner.restore(checkpoint.header.learner, checkpoint.arrays)
    return TrainedAgent(learner)
