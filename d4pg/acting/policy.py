"""A trained policy, and its file."""

import dataclasses
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from d4pg.acting.layers import FUNCTIONS, Layer
from d4pg.acting.network import Network
from d4pg.console import notice
from d4pg.envs.naming import can_be_found, canonical_name, split
from d4pg.envs.observations import NonFinite
from d4pg.envs.source import EnvSource
from d4pg.envs.spaces import in_words
from d4pg.envs.task import Controls, Task
from d4pg.errors import Refusal
from d4pg.experience.statistics import Normaliser
from d4pg.files import Archive, from_json, write_archive

_FORMAT, _VERSION = "policy", 1
_STACKS = ("trunk", "actor", "critic")


@dataclass(frozen=True)
class StoredPolicy:
    network: Network
    task: Task
    algo: str
    env: str
    env_kwargs: dict[str, Any]  # as `to_json` gives them
    discount: float
    origin: dict[str, Any] = field(default_factory=dict)  # updates, env_steps, and mean_return once scored

    def write(self, path: Path) -> None:
        network = self.network
        arrays = {f"normaliser/{name}": array for name, array in network.normaliser._asdict().items()}
        arrays |= {f"lstm/{index}": array for index, array in enumerate(network.lstm)}
        arrays |= {name: array for name in ("log_std", "support") if (array := getattr(network, name)) is not None}
        layout = {"head": network.head, "value_unit": network.value_unit, "lstm": len(network.lstm)}
        for stack in _STACKS:
            layout[stack] = [[kind, len(parts)] for kind, parts in getattr(network, stack)]
            for position, layer in enumerate(getattr(network, stack)):
                arrays |= {f"{stack}/{position}/{index}": array for index, array in enumerate(layer.arrays)}
        header = {"format": _FORMAT, "format_version": _VERSION, **vars(self)}
        write_archive(path, header | {"network": layout, "task": dataclasses.asdict(self.task)}, arrays.items())

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "StoredPolicy":
        """From a policy file, or from a run's folder."""
        with Archive(policy_file(Path(path).expanduser()), _FORMAT, _VERSION) as archive, archive.reading():
            plain = {name: archive.header[name] for name in ("algo", "env", "env_kwargs", "discount", "origin")}
            stored = cls(_read_network(archive), Task.from_json(archive.header["task"]), **plain)
            stored._try_out()
        return stored

    def source(self, env: Any = None, changes: dict[str, Any] | None = None) -> EnvSource:
        """The environment that the policy was evaluated on, or `env`, with `changes` to its arguments."""
        name, changes = canonical_name(self._findable_name() if env is None else env), changes or {}
        same = split(name)[1] == split(self.env)[1]
        if self.env_kwargs and not same:
            notice(f"ENV is not the policy's own, so its arguments are left out: {', '.join(self.env_kwargs)}.")
        kept = {key: value for key, value in self.env_kwargs.items() if same and key not in changes}
        return EnvSource.pack(name, env, from_json(kept) | changes, from_file=env is None)

    def controls(self, max_episode_steps: int | None) -> Controls:
        own = self.task.controls
        return dataclasses.replace(own, max_episode_steps=max_episode_steps or own.max_episode_steps)

    def refuse_unfit(self, task: Task) -> None:
        if not task.fits(self.task):
            raise Refusal(
                f"The policy takes {in_words(self.task.observation_space)} and gives "
                f"{in_words(self.task.action_space)}, but this environment has {in_words(task.observation_space)} "
                f"and {in_words(task.action_space)}. Give the ENV and ENV_KWARGS that it was trained on."
            )

    def _findable_name(self) -> str:
        place, attribute = split(self.env)
        moved = place.endswith(".py") and not Path(place).is_file()
        name = f"{Path(place).name}:{attribute}" if moved else self.env
        try:
            if can_be_found(canonical_name(name)):
                return name
        except Refusal:
            pass
        example = "file.py:Class" if place else f"file_that_registers_it.py:{attribute}"
        raise Refusal(f'The policy\'s environment, {self.env}, cannot be found here. Give it as ENV="{example}".')

    def _try_out(self) -> None:
        network, observer = self.network, self.task.observer()
        features, _ = network.features(np.zeros((1, *observer.shape), observer.dtype), network.blank_memory(1))
        outputs = network.outputs(features)
        if outputs.shape != (1, self.task.actions().size) or not np.isfinite(outputs).all():
            raise ValueError("its weights give no action")


def _read_network(archive: Archive) -> Network:
    layout = archive.header["network"]

    def arrays(prefix: str, count: int) -> tuple[np.ndarray, ...]:
        return tuple(archive[f"{prefix}/{index}"] for index in range(count))

    def stack(name: str) -> list[Layer]:
        if unknown := {kind for kind, _ in layout[name]} - FUNCTIONS.keys():
            raise ValueError(f"unknown layers {unknown}")
        return [Layer(kind, arrays(f"{name}/{position}", count)) for position, (kind, count) in enumerate(layout[name])]

    return Network(
        head=layout["head"],
        normaliser=Normaliser(*(archive[f"normaliser/{name}"] for name in Normaliser._fields)),
        trunk=stack("trunk"),
        actor=stack("actor"),
        critic=stack("critic"),
        lstm=arrays("lstm", layout["lstm"]),
        log_std=archive["log_std"] if layout["head"] == "gaussian" else None,
        support=archive["support"] if layout["head"] == "deterministic" else None,
        value_unit=layout["value_unit"],
    )


def policy_file(path: Path) -> Path:
    """A run's folder stands for its best policy, or its last if none has been scored."""
    folders = (path / "policies", path)
    candidates = [folder / name for name in ("best.npz", "last.npz") for folder in folders] if path.is_dir() else [path]
    for candidate in candidates:
        if candidate.is_file():
            return candidate
    raise Refusal(f"There is no policy at {path}. Give a policy file (.npz), or the folder of a run that saved one.")


class Policy:
    """Takes the simulator's own observations and returns its own actions, without noise."""

    def __init__(self, stored: StoredPolicy) -> None:
        self._network = stored.network
        self._observer, self._actions = stored.task.observer(), stored.task.actions()
        self.reset()

    def reset(self) -> None:
        """Call at the start of each episode: it clears the frame stack and the memory."""
        self._observer.reset()
        self._memory = self._network.blank_memory(1)

    def __call__(self, observation: Any) -> Any:
        try:
            seen = self._observer(observation)
        except NonFinite as error:
            raise Refusal(f"{error}. The policy needs finite numbers.") from None
        features, self._memory = self._network.features(seen[None], self._memory)
        return self._actions.to_simulator(self._network.greedy(self._network.outputs(features)))[0]


def load_policy(path: str | os.PathLike[str]) -> Policy:
    """Loads a policy file, or a run folder's best policy. It needs neither TensorFlow nor the simulator."""
    return Policy(StoredPolicy.read(path))
