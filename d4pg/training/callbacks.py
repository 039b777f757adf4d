"""Callbacks: code that runs in the main process, at fixed points of a run."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from d4pg.files import Json
from d4pg.storage.tables import Row

if TYPE_CHECKING:
    from d4pg.training.loop import Loop


class Callback:
    """Subclass it, override any of its hooks, and list it in CALLBACKS. An error in a hook saves and ends the run."""

    def on_start(self, run: "Run") -> None:
        """The networks are built, and this launch has made no update yet. A resumed run calls it again."""

    def on_update(self, run: "Run") -> None:
        """A compiled call has returned. For D4PG that is a group of up to 48 updates."""

    def on_evaluation(self, run: "Run", row: Row) -> None:
        """`row` has just been added to eval.csv."""

    def on_log(self, run: "Run", step: int, scalars: dict[str, float]) -> None:
        """These numbers have just gone to TensorBoard, at this environment step."""

    def on_video(self, run: "Run", step: int, path: Path) -> None:
        """VIDEO_EVERY has recorded the policy of this environment step, as a GIF file."""

    def on_end(self, run: "Run") -> None:
        """The run is over and saved, however it ended: `run.status` says how."""

    def state(self) -> Any:
        """What a checkpoint should keep for this callback: numbers, text, lists and dicts."""

    def restore(self, state: Any) -> None:
        """Takes back what `state` gave, before `on_start` of a resumed run."""


class Run:
    """The run, as a callback sees it."""

    def __init__(self, loop: "Loop") -> None:
        self._loop = loop
        self.folder: Any = None
        self.settings: Any = None
        self.config: Json = {}
        self.group: str | None = None
        self.status = "failed"
        self.env_steps = self.updates = 0
