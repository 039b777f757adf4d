"""Comparing an export with the policy, on made-up episodes whose observations are like those of training."""

from collections.abc import Callable

import numpy as np

from d4pg.commands.export.graph import input_names, memory_size
from d4pg.envs.heads import Continuous
from d4pg.policy.stored import StoredPolicy

EPISODES, STEPS = 32, 8


class Trial:
    def __init__(self, stored: StoredPolicy) -> None:
        self._stored, rng = stored, np.random.default_rng(0)
        network, observer, actions = stored.network, stored.task.observer, stored.task.actions
        self._frames: dict[str, np.ndarray] = {}  # [steps, episodes, ...]
        for name in input_names(stored):
            size, (mean, scale, _) = (STEPS, EPISODES, *observer.encoders[name].shape), network.normalisers[name]
            mean, scale = (np.broadcast_to(own, observer.dtype[name].shape)[..., -size[-1] :] for own in (mean, scale))
            usual = (
                rng.integers(256, size=size)
                if name in observer.cameras
                else mean + rng.standard_normal(size) / np.where(scale > 0, scale, 1)
            )
            self._frames[name] = usual.astype(np.float32)
        self._seen, self._outputs = (
            observer.blank(STEPS, EPISODES),
            np.zeros((STEPS, EPISODES, actions.size), np.float32),
        )
        self._applied, memory = self._outputs.copy(), network.blank_memory(EPISODES)
        for step, seen in enumerate(self._seen):
            for name, frames in self._frames.items():
                seen[name] = observer.stacked(frames[step], self._seen[step - 1][name] if step else None)
            if stored.task.masked:
                seen["mask"] = (
                    (actions.random(seen, rng) != 0) | (rng.random(seen["mask"].shape) < 0.5) | actions.is_continuous
                )
            if actions.rate_limit is not None and step:
                seen["last_action"] = self._applied[step - 1]
            features, memory = network.features(seen, memory)
            self._outputs[step] = network.outputs(features, seen)
            chosen = network.greedy(self._outputs[step])
            self._applied[step] = actions.applied(chosen, seen) if actions.residual is None else chosen

    def flat_observations(self) -> np.ndarray:
        """[episodes, steps, numbers], as C takes them."""
        parts = [*self._frames.values(), *([self._options()] if self._stored.task.masked else [])]
        return np.concatenate([part.reshape(STEPS, EPISODES, -1) for part in parts], -1).swapaxes(0, 1)

    def run_batches(self, run: Callable[..., dict[str, np.ndarray]]) -> np.ndarray:
        """Returns [episodes, steps, numbers] of actions."""
        size, actions = memory_size(self._stored), []
        state = {"memory": np.zeros((EPISODES, size), np.float32)} if size else {}
        for step, seen in enumerate(self._seen):
            inputs = {outside: seen[name].astype(np.float32) for name, outside in input_names(self._stored).items()}
            results = run(**inputs, **state, **({"mask": self._options()[step]} if self._stored.task.masked else {}))
            state = {"memory": np.array(results["next_memory"])} if size else {}
            actions.append(np.array(results["actions"]).reshape(EPISODES, -1))
        return np.stack(actions, 1)

    def error(self, numbers: np.ndarray) -> float:
        """The largest, as a share of the action range. For a choice, by how much its logit falls short of the best."""
        actions, rows = self._stored.task.actions, numbers.swapaxes(0, 1).reshape(STEPS * EPISODES, -1)
        outputs, applied = (own.reshape(len(rows), -1) for own in (self._outputs, self._applied))
        errors, start = [], 0
        for columns, head in actions.heads:
            got, start = rows[:, start : start + head.numbers], start + head.numbers
            if isinstance(head, Continuous):
                errors.append(self._continuous_errors(head, applied[:, columns], got))
            else:  # so that a tie may go either way
                shortfall = ((applied[:, columns] - head.from_numbers(np.nan_to_num(got))) * outputs[:, columns]).sum(1)
                errors.append(np.where(head.contains(got).all(1), shortfall, np.inf))
        return float(np.max([own.max() for own in errors]))

    def _continuous_errors(self, head: Continuous, applied: np.ndarray, got: np.ndarray) -> np.ndarray:
        residual = self._stored.task.actions.residual
        wanted = head.middle + head.half_range * applied if residual is None else residual * head.half_range * applied
        # A whole number may be rounded either way from a half.
        gaps = np.abs(got - wanted) - np.spacing(np.abs(wanted).astype(np.float32)) - 0.5 * head.is_whole
        return np.maximum(gaps, 0) / np.where(head.half_range > 0, 2 * head.half_range, 1)

    def _options(self) -> np.ndarray:
        return self._seen["mask"][..., ~self._stored.task.actions.is_continuous].astype(np.float32)
