"""A trained policy's file. It holds numbers and names, and no code."""

import dataclasses
import math
import os
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from d4pg.errors import Refusal
from d4pg.files import Archive, Json, from_json, user_path, write_archive
from d4pg.policy import format_1
from d4pg.policy.graph import Graph, Node
from d4pg.policy.network import Network, Normaliser
from d4pg.policy.spaces import whole_numbers
from d4pg.policy.task import Task

_FORMAT, _VERSION = "policy", 4
_MOST_BYTES = 4_000_000_000


@dataclass(frozen=True)
class StoredPolicy:
    """A policy file's content: the networks, the task that fixes the law around them, and where they came from."""

    network: Network
    task: Task
    algo: str
    env: str
    env_kwargs: Json  # as `to_json` gives them
    discount: float
    origin: Json = field(default_factory=dict)  # updates and env_steps; once scored, mean_return and what ranks it
    architecture: Json = field(default_factory=dict)  # the settings that shaped the networks
    provenance: Json = field(default_factory=dict)  # see controller.identify
    controller: Json = field(default_factory=dict)  # under RESIDUAL, `controllers.identify` of the user's

    def write(self, path: Path) -> None:
        """Writes the newest format, atomically."""
        network = self.network
        arrays = {name: array for name in ("log_std", "support") if (array := getattr(network, name)) is not None}
        layout: Json = {"arrays": list(arrays), "value_unit": network.value_unit, "graphs": {}}
        for name, normaliser in network.normalisers.items():
            arrays |= {f"normalisers/{name}/{part}": array for part, array in normaliser._asdict().items()}
        for name, graph in network.graphs().items():
            layout["graphs"][name] = vars(graph) | {"weights": len(graph.weights), "constants": len(graph.constants)}
            arrays |= {f"{name}/{index}": array for index, array in enumerate(graph.weights + graph.constants)}
        header = {"format": _FORMAT, "format_version": _VERSION, **vars(self)}
        write_archive(path, header | {"network": layout, "task": self.task.to_json()}, arrays.items())

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "StoredPolicy":
        """Reads a policy file, or the policy of a run's folder. The whole file is checked."""
        file = policy_file(user_path(path))
        with Archive(file, _FORMAT, _VERSION, _MOST_BYTES) as archive, archive.reading():
            old = archive.header["format_version"] == 1
            header = format_1.header(archive.header) if old else archive.header
            header = {"controller": {}} | header  # which formats 1 and 2 lack
            task = Task.from_json(header["task"])
            network = format_1.network(archive, task) if old else _read_network(archive, task)
            header |= {"architecture": format_1.architecture(archive)} if old else {}
            stored = cls(network, task, *(header[each.name] for each in dataclasses.fields(cls)[2:]))
            stored._check_header()
            stored._check_network()
        return stored

    def _check_header(self) -> None:
        texts = (self.algo, self.env)
        tables = (self.env_kwargs, self.origin, self.architecture, self.provenance, self.controller)
        if not all(isinstance(text, str) and text.strip() and "\0" not in text for text in texts):
            raise ValueError("its algorithm or environment is not a name")
        if not all(isinstance(table, dict) for table in tables) or not 0 <= self.discount <= 1:
            raise ValueError("its header is out of range")
        from_json(self.env_kwargs, lost=lambda name: None)
        scores = [self.origin.get(name, 0) for name in ("updates", "env_steps", "mean_return")]
        if not all(math.isfinite(number) for number in (*scores, self.network.value_unit)):
            raise ValueError("its header has a number that is not finite")

    def _check_network(self) -> None:
        """Raises ValueError unless the graphs fit each other and the task, and give finite numbers."""
        network, observer, size = self.network, self.task.observer, self.task.actions.size
        if list(network.trunk.inputs.items()) != list(observer.shapes(observer.for_actor).items()):
            raise ValueError("its network does not take its observations")
        for name, (mean, scale, limit) in network.normalisers.items():
            if limit.shape or not {mean.shape, scale.shape} <= {(), observer.dtype[name].shape}:
                raise ValueError("its normaliser does not fit its observations")
        (features,) = network.trunk.output_shape()
        if network.lstm:
            if tuple(network.lstm.inputs.items()) != (
                ("features", (features,)),
                ("memory", network.lstm.output_shape()),
            ):
                raise ValueError("its memory does not fit")
            features = network.lstm.output_shape()[0] // 2
        if not _maps(network.actor, features, size):
            raise ValueError("its actor has the wrong shape")
        if critic := network.critic:
            inputs = features + observer.width(observer.for_critic) + size * network.deterministic
            if network.deterministic:  # one output for each atom, or any number of quantiles
                outputs = critic.output_shape()[-1:] if network.support is None else network.support.shape
            else:  # the value of the state, or of each action
                outputs = (1, size)
            if not any(_maps(critic, inputs, count) for count in outputs):
                raise ValueError("its critic has the wrong shape")
        if network.log_std is not None and network.log_std.shape != (size,):
            raise ValueError("its log_std does not fit its actions")
        arrays = [array for graph in network.graphs().values() for array in graph.weights + graph.constants]
        arrays += [part for normaliser in network.normalisers.values() for part in normaliser]
        blank, memory = observer.blank(1), network.blank_memory(1)
        with np.errstate(all="ignore"):
            results = [network.sample(network.actor(network.features(blank, memory)[0]), np.random.default_rng(0))]
            results.append(network.act(blank, memory)[0])
            if network.critic:
                results.append(network.greedy_value(blank, memory))
        if not all(array.dtype.kind == "f" and np.isfinite(array).all() for array in arrays + results):
            raise ValueError("its weights are not finite numbers")

    def refuse_unfit(self, task: Task) -> None:
        """Refuses a simulator on which the policy would read or drive the wrong signals."""
        if not task.fits(self.task):
            raise Refusal(
                f"The policy takes {self.task}, but this environment has {task}. Give the ENV and ENV_KWARGS that "
                "it was trained on, with the same keys in the same order."
            )


def _maps(graph: Graph, inputs: int, outputs: int) -> bool:
    """Whether a graph takes one vector and gives one, of these lengths."""
    return list(graph.inputs.values()) == [(inputs,)] and graph.output_shape() == (outputs,)


def _read_network(archive: Archive, task: Task) -> Network:
    layout = archive.header["network"]

    def graph(name: str, stored: Json) -> Graph:
        weights, constants = whole_numbers([stored["weights"], stored["constants"]], 0)
        arrays = tuple(archive[f"{name}/{index}"] for index in range(weights + constants))
        nodes = tuple(Node(kind, whole_numbers(a, 0), whole_numbers(b, 0)) for kind, a, b in stored["nodes"])
        inputs = {key: whole_numbers(shape, 1) for key, shape in stored["inputs"].items()}
        return Graph(inputs, arrays[:weights], arrays[weights:], nodes, whole_numbers(stored["outputs"], 0))

    normalisers = {
        name: Normaliser(*(archive[f"normalisers/{name}/{part}"] for part in Normaliser._fields))
        for name in task.observer.for_actor + task.observer.for_critic
    }
    parts: Json = {name: graph(name, stored) for name, stored in layout["graphs"].items()}
    parts |= {name: archive[name] for name in ("log_std", "support") if name in layout["arrays"]}
    return Network(task.actions, normalisers, **parts, value_unit=layout["value_unit"])


def policy_file(path: Path) -> Path:
    """A run's folder stands for its best policy, or its last if none has been scored."""
    folders = (path / "policies", path)
    candidates = [folder / name for name in ("best.npz", "last.npz") for folder in folders] if path.is_dir() else [path]
    for candidate in candidates:
        if candidate.is_file():
            return candidate
    raise Refusal(f"There is no policy at {path}. Give a policy file (.npz), or the folder of a run that saved one.")
