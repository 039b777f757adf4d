"""The command line. Each command imports what it needs, so that a refusal comes quickly."""

import argparse
import contextlib
import os
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import d4pg
from d4pg.errors import Refusal, RunFailed

_STARTED = time.monotonic()


def run(arguments: Sequence[str] | None = None) -> NoReturn:
    """Runs a command and ends the process."""
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # our NumPy work is small, and threads take time to start
    try:
        status = main(sys.argv[1:] if arguments is None else arguments)
    except SystemExit as stop:
        if not isinstance(stop.code, int):
            raise
        status = stop.code
    if "tensorflow" in sys.modules:  # all is saved and closed, and unloading it would take another second
        with contextlib.suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)
    sys.exit(status)


def main(arguments: Sequence[str]) -> int:
    # Settings may stand anywhere among the options.
    options, rest = _parser().parse_known_args(arguments)
    try:
        if rest and "settings" not in options:
            raise Refusal(f"Cannot read {rest[0]!r}. See `d4pg {options.command} --help`.")
        options.settings = [*getattr(options, "settings", ()), *rest]
        options.handler(options)
    except (Refusal, RunFailed) as error:
        sys.stdout.flush()
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, Refusal) else 1
    except OSError as error:
        if error.filename is None:
            raise
        print(f"Error: cannot use {error.filename}: {error.strerror}. Check the path and the disk.", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("d4pg", description="From a simulator to a controller.")
    parser.add_argument("--version", action="version", version=d4pg.__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(handler: Any, policy: bool = False, params: bool = False, settings: bool = False) -> Any:
        name, about = handler.__name__.lstrip("_"), handler.__doc__
        added = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        added.set_defaults(handler=handler)
        if policy:
            added.add_argument("policy", metavar="POLICY", help="a policy file, or a run's folder for its best")
        if params:
            added.add_argument("--params", metavar="FILE", help="default: params.py, if this folder has one")
        if params or settings:
            added.add_argument("settings", metavar="NAME=VALUE", nargs="*", default=[])
        return added

    command(_init)
    for handler in (_check, _train, _play):
        command(handler, params=True)
    evaluate = command(_evaluate, policy=True, settings=True)
    evaluate.add_argument("--episodes", metavar="N", type=int, default=100, help="default: 100")
    evaluate.add_argument("--seed", metavar="S", type=int, default=0, help="the first episode's; default: 0")
    evaluate.add_argument("--json", action="store_true", help="print the result as JSON")
    export = command(_export, policy=True)
    export.add_argument("--format", required=True, type=str.lower, choices=("savedmodel", "litert", "onnx"))
    export.add_argument("--output", metavar="PATH", required=True, type=Path)
    plot = command(_plot)
    plot.add_argument("runs", metavar="RUN_DIR", nargs="+", type=Path)
    plot.add_argument("--output", metavar="FILE", required=True, type=Path, help="a .png, .svg or .pdf")
    plot.add_argument("--x", choices=("steps", "seconds"), default="steps", help="the horizontal axis; default: steps")
    return parser


def _read(options: argparse.Namespace) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """train_params, play_params and the command line's settings."""
    from d4pg.config.params_file import parse_assignments, read_params

    return *read_params(options.params), parse_assignments(options.settings)


def _init(options: argparse.Namespace) -> None:
    """Write a commented params.py into this folder."""
    from d4pg.config.template import params_template

    try:
        with open("params.py", "x", encoding="utf-8") as file:
            file.write(params_template())
    except FileExistsError:
        raise Refusal("params.py already exists here. Edit it, or move it away first.") from None
    print("Wrote params.py. Set ENV in it, then run `d4pg train`.")


def _check(options: argparse.Namespace) -> None:
    """Try the environment, and say what it is and what is wrong with it."""
    from d4pg.results.check import check

    in_file, _, typed = _read(options)
    check(in_file | typed)


def _train(options: argparse.Namespace) -> None:
    """Train a policy."""
    from d4pg.learning.startup import OPTIONAL_IMPORTS
    from d4pg.training.launch import launch

    in_file, _, typed = _read(options)
    launch(in_file | typed, _STARTED, hide=OPTIONAL_IMPORTS)


def _play(options: argparse.Namespace) -> None:
    """Play a saved policy and record it."""
    from d4pg.playing.play import play

    play(*_read(options))


def _evaluate(options: argparse.Namespace) -> None:
    """Score a policy on fresh episodes."""
    from d4pg.config.params_file import parse_assignments
    from d4pg.results.evaluate import evaluate

    evaluate(options.policy, options.episodes, options.seed, parse_assignments(options.settings), options.json)


def _export(options: argparse.Namespace) -> None:
    """Write a policy for deployment."""
    from d4pg.results.export import export

    export(options.policy, options.format, options.output.expanduser())


def _plot(options: argparse.Namespace) -> None:
    """Draw learning curves."""
    from d4pg.results.plot import plot

    plot(options.runs, options.output.expanduser(), options.x)
