"""An array that overwrites its oldest rows, and that can be saved while it goes on changing."""

import threading
from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

from d4pg.files import Arrays

_CHUNK_BYTES = 4_000_000


class Ring:
    def __init__(self, capacity: int, dtype: DTypeLike) -> None:
        self.rows = np.zeros(capacity, dtype)  # pages cost memory only once written
        self.added = 0
        self._chunk = max(1, _CHUNK_BYTES // self.rows[:1].nbytes)
        self._lock = threading.Lock()
        # The chunks that a snapshot has yet to give: a copy, or None while they are unchanged.
        self._owed: dict[int, np.ndarray | None] = {}

    def __len__(self) -> int:
        return min(self.added, len(self.rows))

    def add(self, rows: np.ndarray) -> np.ndarray:
        """Returns where the rows went."""
        capacity = len(self.rows)
        self.added += len(rows)
        rows = rows[-capacity:]
        indices = np.arange(self.added - len(rows), self.added) % capacity
        if self._owed:
            self._keep(np.unique(indices // self._chunk).tolist())
        start = (self.added - len(rows)) % capacity
        fits = min(len(rows), capacity - start)
        self.rows[start : start + fits] = rows[:fits]
        if fits < len(rows):
            self.rows[: len(rows) - fits] = rows[fits:]
        return indices

    def snapshot(self, name: str) -> Iterator[tuple[str, np.ndarray]]:
        """The rows as they are now, in named chunks that another thread can take later. One at a time."""
        size, added = len(self), self.added
        self._owed = dict.fromkeys(range(-(-size // self._chunk)))

        def chunks() -> Iterator[tuple[str, np.ndarray]]:
            yield f"{name}/added", np.array(added)
            for number in list(self._owed):
                self._keep([number])
                with self._lock:
                    chunk = self._owed.pop(number)
                assert chunk is not None
                yield f"{name}/{number}", chunk[: size - number * self._chunk]

        return chunks()

    def _keep(self, numbers: list[int]) -> None:
        with self._lock:
            for number in numbers:
                if number in self._owed and self._owed[number] is None:
                    self._owed[number] = self.rows[number * self._chunk : (number + 1) * self._chunk].copy()

    def restore(self, archive: Arrays, name: str) -> None:
        self.added = int(archive[f"{name}/added"])
        start = number = 0
        while start < len(self):
            chunk = archive[f"{name}/{number}"]
            if chunk.dtype != self.rows.dtype or not len(chunk):
                raise ValueError("its replay does not fit its settings")
            self.rows[start : start + len(chunk)] = chunk
            start, number = start + len(chunk), number + 1
