"""The rows of one vector environment, as a batch of simulators."""

import math
from collections.abc import Mapping

import numpy as np

from d4pg.envs.scenario import Scenario
from d4pg.envs.simulator import LARGEST_NUMBER, Outcome, Progress, Simulators
from d4pg.envs.vector import Final, VectorEnv
from d4pg.errors import NonFinite
from d4pg.policy.actions import allows_nothing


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
        super().__init__(lambda column, arguments: env, first_row.task.preprocessing, first_row.make_controller)
        self._env = env
        self._allocate(env.vector_size)
        self._current = self.frames.copy()  # what each row shows, even if `frames` has its last episode's end
        self._finite = np.zeros(self.count, bool)  # so the first start resets them all
        self._abandoned = np.zeros(self.count, bool)
        self._finals: dict[int, Final] = {}  # of the rows that have not started another episode yet
        self._last_numbers = np.zeros((self.count, self.actions.numbers))

    def observation(self, column: int) -> object:
        return self._finals[column].observation if column in self._finals else self._env.observation_of(column)

    def info(self, column: int) -> object:
        return self._finals[column].info if column in self._finals else self._env.info_of(column)

    def positions(self, columns: list[int]) -> np.ndarray:
        positions, is_reset = self._last_numbers[columns].astype(float), self._env.row_steps[columns] == 0
        if is_reset.any():
            positions[is_reset] = super().positions(np.array(columns)[is_reset].tolist())
        return positions

    def can_start(self, columns: list[int]) -> list[int]:
        if self._needs_full_reset():
            return columns
        is_ready = ~self._env.resetting & (self._is_usable() | self._env.can_reset_rows)
        return [column for column in columns if is_ready[column]]

    def capture(self, columns: np.ndarray) -> dict[int, str]:
        return {}  # images are encoded with the rest of the batch

    def abandon(self, column: int) -> None:
        self._abandoned[column] = True

    def _is_usable(self) -> np.ndarray:
        return self._finite & ~self._abandoned

    def _needs_full_reset(self) -> bool:
        """Whether no row is of any use until it is reset."""
        return not self._is_usable().any()

    def _reset(self, scenarios: Mapping[int, Scenario]) -> Progress[dict[int, str]]:
        needs_reset = np.zeros(self.count, bool)
        needs_reset[list(scenarios)] = True
        needs_reset &= (self._env.row_steps > 0) | ~self._is_usable()
        if self._needs_full_reset() or needs_reset.all():
            self._env.reset_all(next(iter(scenarios.values())).seed)
            self._abandoned[:] = False
            self._encode_rows()
        elif needs_reset.any() and self._env.can_reset_rows:
            self._env.reset_rows(needs_reset)
            self._abandoned[needs_reset] = False
            self._encode_rows()
        yield None
        for column in scenarios:
            self._finals.pop(column, None)
        return self._publish(np.array(list(scenarios)))

    def _step(self, numbers: np.ndarray, columns: np.ndarray) -> Progress[Outcome]:
        step = self._env.step_all(numbers, columns)
        self._last_numbers, rewards, finals = numbers, step.rewards, step.finals
        if finals:
            self._abandoned[list(finals)] = False
        if len(columns) < self.count:
            is_asked = np.zeros(self.count, bool)
            is_asked[columns] = True
            rewards, finals = np.where(is_asked, rewards, 0), {row: finals[row] for row in finals if is_asked[row]}
        self._encode_rows()
        self._finals |= finals
        failures = self._publish(columns[~np.isin(columns, list(finals))] if finals else columns)
        for column, final in finals.items():
            try:
                self._publish_final(column, final)
            except NonFinite as error:
                failures[column] = str(error)
        for column in (~(np.abs(rewards) < LARGEST_NUMBER)).nonzero()[0].tolist():
            failures[column] = f"the reward is {rewards[column]}"
        if failures:
            rewards[list(failures)] = 0
        # Some environments declare a limit, and leave it to their caller to end the episode there.
        steps = self._env.row_steps[columns]
        is_at_limit = (steps > 0) & (steps % self._env.row_limits[columns] == 0)
        endings = dict.fromkeys(columns[is_at_limit].tolist(), "time_limit")
        endings |= {column: "terminated" if step.terminated[column] else "time_limit" for column in finals}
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

    def _publish(self, columns: np.ndarray) -> dict[int, str]:
        """Puts what these rows show in `frames`. Returns the cause for each that shows a non-finite number."""
        finite = self._finite[columns]
        shown = columns[finite]
        if self.actions.choices and not (allowed := self.actions.allows_any(self._current["mask"][shown])).all():
            raise allows_nothing(int(self._env.row_steps[shown[~allowed][0]]))
        if len(shown) == self.count:
            self.frames[:] = self._current
            return {}
        self.frames[shown] = self._current[shown]
        return {column: self._describe_non_finite(column) for column in columns[~finite].tolist()}

    def _publish_final(self, column: int, final: Final) -> None:
        """Puts an episode's last observation in `frames`, although its row may have been reset since."""
        for name, encode in self.task.observer.encoders.items():
            self.frames[name][column] = encode(final.observation)
        if self.actions.choices:
            is_usable = final.mask is not None and self.actions.allows_any(final.mask)
            self.frames["mask"][column] = final.mask if is_usable else True

    def _describe_non_finite(self, column: int) -> str:
        vectors = [(encode, self._current[name][column]) for name, encode in self.task.observer.vectors.items()]
        return next(encode.worst_in(vector) for encode, vector in vectors if not np.abs(vector).max() < LARGEST_NUMBER)
