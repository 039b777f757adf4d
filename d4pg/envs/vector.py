"""Vector environments: Gymnasium's three autoreset modes and Stable-Baselines3's VecEnv, as a batch of simulators."""

import contextlib
import copy
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from d4pg.envs.adapter import AnyEnv, Goals, is_step_limit, running_statistics_refusal, seed_global_generators
from d4pg.envs.simulator import Outcome, Progress, Scenario, Simulators
from d4pg.errors import NonFinite, Refusal
from d4pg.policy import spaces
from d4pg.policy.actions import Actions, allows_nothing, mask_in, read_mask, read_masks
from d4pg.policy.encoding import LARGEST_NUMBER
from d4pg.policy.preprocessing import Preprocessing

_MOST_ENVS = 65_536
_FINAL_KEYS = ("final_obs", "final_info")
_LIMIT_NAMES = ("_max_episode_steps", "max_episode_steps")


def adapt(env: Any) -> AnyEnv:
    """The adapter that fits what the user's ENV made."""
    if hasattr(env, "num_envs") and hasattr(env, "single_action_space"):
        return VectorEnv(env)
    if hasattr(env, "num_envs") and hasattr(env, "step_wait"):
        return VectorEnv(_FromStableBaselines(env))
    return AnyEnv(env)


class Final(NamedTuple):
    """What the last step of an episode showed."""

    observation: object
    info: dict
    mask: np.ndarray | None


class VectorStep(NamedTuple):
    rewards: np.ndarray
    terminated: np.ndarray
    finals: dict[int, Final]  # for each row whose episode ended


class VectorEnv(AnyEnv):
    """Training uses every row, through `step_all`. As an AnyEnv it is its first row, which is scored and played.

    Attributes:
        observations, masks: the batch to act on next. `masks` is [rows, options], or None without masks.
        resetting: [rows]: True where the next step will only reset the row.
        row_steps: [rows]: the steps of each row since its reset.
        row_limits: [rows]: the time limit that each declares, or infinity.
        can_reset_rows: whether some rows can be reset without the others.
    """

    def __init__(self, env: Any) -> None:
        mode = (getattr(env, "metadata", None) or {}).get("autoreset_mode", "NextStep")
        self._mode = str(getattr(mode, "value", mode))
        if self._mode not in ("NextStep", "SameStep", "Disabled"):
            raise Refusal(f"The vector environment's autoreset_mode is {mode!r}. Use a gymnasium.vector.AutoresetMode.")
        if not 0 < env.num_envs <= _MOST_ENVS:
            raise Refusal(f"The vector has {env.num_envs:,} environments. Give it from 1 to {_MOST_ENVS:,}.")
        # Runs a method in each of the environments, which may be in other processes.
        self._call = getattr(getattr(env, "unwrapped", env), "call", None)
        super().__init__(env, prefix="single_")
        self.vector_size = int(env.num_envs)
        self.row_limits = self._row_limits()
        self.limit = int(self.row_limits[0]) if self.row_limits[0] < np.inf else None
        # Gymnasium's own two can in every mode, but a wrapper around them may take any reset to be of all rows.
        self.can_reset_rows = self._mode == "Disabled" or type(env).__module__.startswith("gymnasium.vector.")
        self._actions = Actions(self.action_space, Preprocessing())
        self._has_mask_method = bool(self._actions.choices) and self._all_have("action_masks")
        self.resetting = np.zeros(self.vector_size, bool)
        self.row_steps = np.zeros(self.vector_size, int)
        self.observations: Any = None
        self.masks: np.ndarray | None = None
        self._infos: Any = {}
        self._reset_infos: dict[int, Any] = {}  # the batch of infos for each row that was reset after the latest step
        self._outdated: dict[str, np.ndarray] = {}  # for each pending attribute, the rows that lack its new value

    def set_attributes(self, values: Mapping[str, object]) -> None:
        """Each row gets them as its episode ends, which is just after its reset if that comes in the same step.

        An attribute of the vector itself, which all rows share, changes when the first episode ends.
        """
        super().set_attributes(values)
        self._outdated |= {name: np.ones(self.vector_size, bool) for name in values}

    def _has(self, name: str) -> bool:
        return self._all_have(name) or super()._has(name)

    def _set_pending(self, rows: np.ndarray) -> None:
        for name, outdated in list(self._outdated.items()):
            due = rows & outdated
            if not due.any():
                continue
            if self._all_have(name):
                self._set_in_rows(name, self._pending[name], due)
                outdated[due] = False
            else:
                self._set(name, self._pending[name])
                outdated[:] = False

    def _set_in_rows(self, name: str, value: object, rows: np.ndarray) -> None:
        if isinstance(self.env, _FromStableBaselines):  # its set_attr() stops at the outermost wrapper
            self.env.venv.env_method("set_wrapper_attr", name, value, indices=np.flatnonzero(rows).tolist())
        else:
            present = self._call_each("get_wrapper_attr", name)
            values = [copy.deepcopy(value) if is_due else old for is_due, old in zip(rows, present, strict=True)]
            self.env.unwrapped.set_attr(name, values)

    def reset_all(self, seed: int | None) -> None:
        self._set_pending(np.ones(self.vector_size, bool))
        if seed is not None:
            seed_global_generators(seed)
        self.resetting[:] = False
        self.row_steps[:] = 0
        self._take_in(*self.env.reset(seed=seed))

    def reset_rows(self, rows: np.ndarray) -> None:
        """`rows` is a boolean mask. It needs `can_reset_rows`."""
        self._set_pending(rows)
        self.observations, infos = self.env.reset(options={"reset_mask": rows.copy()})
        self.resetting[rows] = False
        self.row_steps[rows] = 0
        self._reset_infos |= dict.fromkeys(np.flatnonzero(rows).tolist(), infos)
        self.masks = self._read_masks()

    def step_all(self, numbers: np.ndarray, rows: np.ndarray) -> VectorStep:
        """Steps every row with `numbers`: [vector_size, numbers], in the simulator's units.

        Actions were chosen only for `rows`. The others hold theirs, unless a mask now forbids them.
        """
        if self.masks is not None and len(rows) < self.vector_size:
            actions = self._actions
            chosen = numbers[rows]
            numbers = actions.to_numbers(actions.best_allowed(actions.from_numbers(numbers), self.masks))
            numbers[rows] = chosen
        result = self.env.step(spaces.assemble(self.action_space, iter(self._actions.numbers_to_leaves(numbers))))
        if len(result) != 5:
            raise Refusal(f"The vector's step() returned {len(result)} values. Use a gymnasium.vector.VectorEnv.")
        observations, rewards, terminated, truncated, infos = result
        taken = ~self.resetting
        terminated, truncated = (
            np.array(flags, bool).reshape(taken.shape) & taken for flags in (terminated, truncated)
        )
        ended = terminated | truncated
        self._take_in(observations, infos)
        finals = {row: self._final(row) for row in ended.nonzero()[0].tolist()}
        self.row_steps += taken
        if finals:
            self.row_steps[ended] = 0
            self._set_pending(ended)
        if self._mode == "NextStep":
            self.resetting = ended
        elif self._mode == "Disabled" and finals:
            self.reset_rows(ended)
        return VectorStep(np.array(rewards, np.float64).reshape(self.vector_size), terminated, finals)

    def observation_of(self, row: int) -> object:
        return _copy_of_row(self.observations, row)

    def info_of(self, row: int) -> dict:
        return _info_of_row(self._reset_infos.get(row, self._infos), row)

    def reset(self, seed: int | None) -> tuple[object, object]:
        self.steps = 0
        self.reset_all(seed)
        self._first_mask = None if self.masks is None else self.masks[0]
        return self.observation_of(0), self.info_of(0)

    def step(self, action: object) -> tuple[object, object, bool, bool, object]:
        numbers = self._actions.numbers_in(action)[None].repeat(self.vector_size, 0)
        step = self.step_all(numbers, rows=np.array([0]))
        self.steps += 1
        observation, info, self._first_mask = step.finals.get(0) or self._latest(0)
        terminated = bool(step.terminated[0])
        truncated = (0 in step.finals and not terminated) or self.steps == self.limit
        return observation, step.rewards[0], terminated, truncated, info

    def mask(self, info: object, observation: object = None) -> object:
        return None if self._first_mask is None else self._first_mask[~self._actions.is_continuous]

    def _take_in(self, observations: object, infos: object) -> None:
        self.observations = observations
        self._infos = infos
        self._reset_infos = {}
        self.masks = self._read_masks()

    def _read_masks(self) -> np.ndarray | None:
        if not self._actions.choices:
            return None
        if (method := getattr(self.env, "action_masks", None)) is not None:
            given = method() if callable(method) else method
        elif self._has_mask_method:
            given = self._call_each("action_masks")
        else:
            given = self._masks_in_latest_step()
        return None if given is None else read_masks(self._actions, given, self.vector_size)

    def _masks_in_latest_step(self) -> object:
        """The masks in the infos or observations: one array if every row is in it, else a list; None if absent."""
        infos = self._infos
        if isinstance(infos, Mapping) and not self._reset_infos:
            given = mask_in(infos, self.observations)
            is_from_all = all(np.all(infos.get(f"_{key}", True)) for key in infos if infos[key] is given)
            if given is None or (isinstance(given, np.ndarray) and is_from_all):
                return given
        masks = [mask_in(self.info_of(row), self.observation_of(row)) for row in range(self.vector_size)]
        return masks if any(mask is not None for mask in masks) else None

    def _latest(self, row: int) -> Final:
        return Final(self.observation_of(row), self.info_of(row), None if self.masks is None else self.masks[row])

    def _final(self, row: int) -> Final:
        infos = self._infos
        if self._mode != "SameStep":
            if "final_obs" in infos or "final_observation" in infos:
                raise Refusal(
                    "The vector environment resets in the same step, and does not say so. Set its "
                    'metadata["autoreset_mode"] to AutoresetMode.SAME_STEP.'
                )
            return self._latest(row)
        if not isinstance(infos, Mapping) and "final_obs" in infos[row]:
            observation, info = infos[row]["final_obs"], infos[row].get("final_info", {})
        elif "final_obs" in infos:
            observation = _copy_of_row(infos["final_obs"], row, whole=True)
            info = _info_of_row(infos.get("final_info", infos), row)
        else:
            raise Refusal('A vector environment that resets in the same step must give info["final_obs"].')
        given = mask_in(info, observation) if self._actions.choices else None
        return Final(observation, info, None if given is None else read_mask(self._actions, given))

    def _call_each(self, name: str, *arguments: object) -> Any:
        assert self._call is not None
        return self._call(name, *arguments)

    def _all_have(self, name: str) -> bool:
        return self._call is not None and all(self._call_each("has_wrapper_attr", name))

    def _attribute(self, name: str) -> Any:
        value = super()._attribute(name)
        if value is None and self._all_have(name):
            return self._call_each("get_wrapper_attr", name)[0]
        return value

    def _method(self, name: str) -> Any:
        method = super()._attribute(name)
        if method is None and self._all_have(name):
            return lambda *arguments: self._call_each(name, *arguments)[0]
        return method

    def _row_limits(self) -> np.ndarray:
        name = next(filter(self._all_have, _LIMIT_NAMES), None)
        limits = self._call_each("get_wrapper_attr", name) if name else [self.limit] * self.vector_size
        return np.array([limit if is_step_limit(limit) else self.limit or np.inf for limit in limits], float)

    def _goals(self) -> Goals | None:
        """Hindsight finds these methods' forms by trial, and an error would end an environment in another process."""
        goals = super()._goals()
        if goals is None or super()._attribute("compute_reward") is not None:  # it is in this process
            return goals
        if makers := getattr(getattr(self.env, "unwrapped", self.env), "env_fns", None):
            local = functools.cache(lambda: _goals_of_a_copy(makers[0]))
            return Goals(lambda *given: local().reward(*given), lambda *given: local().terminated(*given))

        def reward_for_batches(achieved: object, desired: object, infos: object) -> object:
            """Stable-Baselines3 calls it in this form alone."""
            return goals.reward(achieved, desired, infos) if isinstance(infos, np.ndarray) else None

        return Goals(reward_for_batches, None)

    def _refuse_running_statistics(self) -> None:
        super()._refuse_running_statistics()
        if self._all_have("update_running_mean") and any(self._call_each("update_running_mean")):
            raise running_statistics_refusal("NormalizeObservation" if self._all_have("obs_rms") else "NormalizeReward")

    def _render(self, mode: str) -> object:
        frames = super()._render(mode)
        return frames[0] if isinstance(frames, tuple | list) or np.ndim(frames) == 4 else frames  # type: ignore[arg-type, index]


class LockstepSimulators(Simulators):
    """Every row moves at every step, and a row that is in no episode holds its action.

    A row may be under way when an episode should start in it: after a cut, or if its episode ended while the other
    rows were still repeating their actions. It is then reset if the vector allows that, and else goes on from where it
    stands. A row that ran away or is not finite waits for a reset.
    """

    in_lockstep = True

    def __init__(self, first_row: Simulators) -> None:
        env = first_row.envs[0]
        assert isinstance(env, VectorEnv)
        super().__init__(lambda row, arguments: env, first_row.task.preprocessing, first_row.make_controller)
        self._env = env
        self._allocate(env.vector_size)
        self._current = self.frames.copy()  # what each row shows, even if `frames` has its last episode's end
        self._finite = np.zeros(self.count, bool)  # so the first start resets them all
        self._abandoned = np.zeros(self.count, bool)
        self._finals: dict[int, Final] = {}  # of the rows that have not started another episode yet
        self._last_numbers = np.zeros((self.count, self.actions.numbers))

    def observation(self, row: int) -> object:
        return self._finals[row].observation if row in self._finals else self._env.observation_of(row)

    def info(self, row: int) -> object:
        return self._finals[row].info if row in self._finals else self._env.info_of(row)

    def positions(self, rows: list[int]) -> np.ndarray:
        positions = self._last_numbers[rows].astype(float)
        is_reset = self._env.row_steps[rows] == 0
        if is_reset.any():
            positions[is_reset] = super().positions(np.array(rows)[is_reset].tolist())
        return positions

    def can_start(self, rows: list[int]) -> list[int]:
        if not self._is_usable().any():  # then all are reset
            return rows
        is_ready = ~self._env.resetting & (self._is_usable() | self._env.can_reset_rows)
        return [row for row in rows if is_ready[row]]

    def capture(self, rows: np.ndarray) -> dict[int, str]:
        return {}  # images are encoded with the rest of the batch

    def abandon(self, row: int) -> None:
        self._abandoned[row] = True

    def _is_usable(self) -> np.ndarray:
        return self._finite & ~self._abandoned

    def _reset(self, scenarios: Mapping[int, Scenario]) -> Progress[dict[int, str]]:
        needs_reset = np.zeros(self.count, bool)
        needs_reset[list(scenarios)] = True
        needs_reset &= (self._env.row_steps > 0) | ~self._is_usable()
        if not self._is_usable().any() or needs_reset.all():
            self._env.reset_all(next(iter(scenarios.values())).seed)
            self._abandoned[:] = False
            self._encode_rows()
        elif needs_reset.any() and self._env.can_reset_rows:
            self._env.reset_rows(needs_reset)
            self._abandoned[needs_reset] = False
            self._encode_rows()
        yield None
        for row in scenarios:
            self._finals.pop(row, None)
        return self._publish(np.array(list(scenarios)))

    def _step(self, numbers: np.ndarray, rows: np.ndarray) -> Progress[Outcome]:
        step = self._env.step_all(numbers, rows)
        self._last_numbers = numbers
        self._abandoned[list(step.finals)] = False
        rewards = np.zeros(self.count)
        rewards[rows] = step.rewards[rows]
        finals = {row: final for row, final in step.finals.items() if row in rows}
        self._encode_rows()
        self._finals |= finals
        failures = self._publish(rows[~np.isin(rows, list(finals))] if finals else rows)
        for row, final in finals.items():
            try:
                self._publish_final(row, final)
            except NonFinite as error:
                failures[row] = str(error)
        for row in (~(np.abs(rewards) < LARGEST_NUMBER)).nonzero()[0].tolist():
            failures[row] = f"the reward is {rewards[row]}"
        rewards[list(failures)] = 0
        # Some environments declare a limit, and leave it to their caller to end the episode there.
        steps = self._env.row_steps[rows]
        is_at_limit = (steps > 0) & (steps % self._env.row_limits[rows] == 0)
        endings = dict.fromkeys(rows[is_at_limit].tolist(), "time_limit")
        endings |= {row: "terminated" if step.terminated[row] else "time_limit" for row in finals}
        yield None
        return Outcome(rewards, rewards, endings, failures)

    def _encode_rows(self) -> None:
        """Encodes the vector's latest observations and masks, and notes which rows are finite."""
        self._finite[:] = True
        for name, encode in self.task.observer.encoders.items():
            self._current[name] = batch = encode(self._env.observations, (self.count,))
            if name in self.task.observer.vectors and not math.isfinite(np.vdot(batch, batch)):
                self._finite &= np.abs(batch).max(1) < LARGEST_NUMBER
        if self._env.masks is not None:
            self._note_masks()
        if self.actions.choices:
            self._current["mask"] = True if self._env.masks is None else self._env.masks

    def _publish(self, rows: np.ndarray) -> dict[int, str]:
        """Puts what these rows show in `frames`. Returns the cause for each that shows a non-finite number."""
        finite = self._finite[rows]
        shown = rows[finite]
        if self.actions.choices and not (allowed := self.actions.allows_any(self._current["mask"][shown])).all():
            raise allows_nothing(int(self._env.row_steps[shown[~allowed][0]]))
        if len(shown) == self.count:
            self.frames[:] = self._current
            return {}
        self.frames[shown] = self._current[shown]
        return {row: self._describe_non_finite(row) for row in rows[~finite].tolist()}

    def _publish_final(self, row: int, final: Final) -> None:
        """Puts an episode's last observation in `frames`, although its row may have been reset since."""
        for name, encode in self.task.observer.encoders.items():
            self.frames[name][row] = encode(final.observation)
        if self.actions.choices:
            is_usable = final.mask is not None and self.actions.allows_any(final.mask)
            self.frames["mask"][row] = final.mask if is_usable else True

    def _describe_non_finite(self, row: int) -> str:
        vectors = [(encode, self._current[name][row]) for name, encode in self.task.observer.vectors.items()]
        return next(encode.worst_in(vector) for encode, vector in vectors if not np.abs(vector).max() < LARGEST_NUMBER)


class _FromStableBaselines:
    """Stable-Baselines3's VecEnv, as a Gymnasium vector that resets in the same step."""

    def __init__(self, venv: Any) -> None:
        self.venv = venv
        self.num_envs = venv.num_envs
        self.metadata = {"autoreset_mode": "SameStep"}
        self.single_observation_space = venv.observation_space
        self.single_action_space = venv.action_space
        self.call = venv.env_method if hasattr(venv, "env_method") else None

    def reset(self, seed: int | None) -> tuple[object, list[dict]]:
        if seed is not None and hasattr(self.venv, "seed"):
            self.venv.seed(seed)
        return self.venv.reset(), self._reset_infos()

    def step(self, actions: object) -> tuple:
        if isinstance(actions, Mapping | tuple):  # it takes a whole action for each environment
            actions = [_copy_of_row(actions, row) for row in range(self.num_envs)]
        observations, rewards, ended, infos = self.venv.step(actions)
        ended = np.array(ended, bool)
        infos = list(infos)
        truncated = ended & np.array([info.get("TimeLimit.truncated", False) for info in infos], bool)
        for row in np.flatnonzero(ended).tolist():
            final_info = dict(infos[row])
            if "terminal_observation" not in final_info:
                raise Refusal('A VecEnv must give info["terminal_observation"] at the end of an episode.')
            final = {"final_obs": final_info.pop("terminal_observation"), "final_info": final_info}
            infos[row] = self._reset_infos()[row] | final
        return observations, rewards, ended & ~truncated, truncated, infos

    def close(self) -> None:
        if hasattr(self.venv, "close"):
            self.venv.close()

    def _reset_infos(self) -> list[dict]:
        return list(getattr(getattr(self.venv, "unwrapped", self.venv), "reset_infos", [{}] * self.num_envs))


def _goals_of_a_copy(make_env: Any) -> Any:
    with contextlib.closing(AnyEnv(make_env())) as env:  # closed at once, since it may hold a licence
        return env.goals


def _copy_of_row(batch: Any, row: int, whole: bool = False) -> object:
    """A copy, because vector environments reuse their buffers. `whole`: a tuple holds whole observations."""
    if isinstance(batch, Mapping):
        return {key: _copy_of_row(part, row) for key, part in batch.items()}
    if isinstance(batch, tuple) and not whole:
        return tuple(_copy_of_row(part, row) for part in batch)
    return batch[row].copy() if isinstance(batch[row], np.ndarray) else batch[row]


def _info_of_row(infos: Any, row: int) -> dict:
    """One row's info, from a list or from Gymnasium's dict of arrays, where "_key" marks the rows that have "key"."""
    if not isinstance(infos, Mapping):
        return infos[row] or {}
    info = {}
    for key, values in infos.items():
        present = infos.get(f"_{key}")
        if not str(key).startswith("_") and key not in _FINAL_KEYS and (present is None or present[row]):
            if isinstance(values, Mapping):
                info[key] = _info_of_row(values, row)
            else:
                info[key] = values[row] if isinstance(values, np.ndarray) and values.ndim else values
    return info
