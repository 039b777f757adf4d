"""The command line. Each command imports what it needs, so that a refusal comes quickly."""

import argparse
import atexit
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import d4pg
from d4pg.console import ignore_closed_output
from d4pg.errors import Refusal, RunFailed
from d4pg.files import user_path

if TYPE_CHECKING:
    from d4pg.control.signoff.playing import Request

_STARTED = time.monotonic()
_FORMATS = ("savedmodel", "litert", "onnx", "keras", "c", "fmu")
_BAND_HELP = "the median and range over the seeds (the default), or the interquartile mean and its 95%% interval"
_VARY_HELP = "also score these values of actuator_gain, dead_time or a simulator's argument; may be repeated"


def run(arguments: Sequence[str] | None = None) -> NoReturn:
    """Runs a command and ends the process."""
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # our NumPy work is small, and threads take time to start
    ignore_closed_output()
    arguments = sys.argv[1:] if arguments is None else arguments
    del sys.argv[1:]  # a simulator that reads the command line, here or in a worker, must not see ours
    try:
        status = main(arguments)
    except SystemExit as stop:
        if not isinstance(stop.code, int):
            raise
        status = stop.code
    lingering = any(not thread.daemon for thread in threading.enumerate() if thread is not threading.main_thread())
    # Everything is saved. A normal exit would spend a second unloading TensorFlow, or wait on a simulator's thread.
    if "tensorflow" in sys.modules or lingering:
        if "tensorflow" in sys.modules:
            from d4pg.networks import code_cache

            code_cache.close()
        else:
            atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    sys.exit(status)


def main(arguments: Sequence[str]) -> int:
    """Runs a command, and returns the exit status: 0, 1 for a run that failed, or 2 for a refusal."""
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
    from d4pg.commands.init import usual_settings_help

    parser = argparse.ArgumentParser("d4pg", description="Train D4PG on a simulator, and use the policy.")
    parser.add_argument("--version", action="version", version=d4pg.__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(handler: Callable[[argparse.Namespace], None], *takes: str) -> argparse.ArgumentParser:
        """Adds the command that `handler` is named after, with the groups of arguments that `takes` names."""
        about = handler.__doc__
        added = commands.add_parser(handler.__name__.lstrip("_"), help=about, description=about, allow_abbrev=False)
        added.set_defaults(handler=handler)
        if "policy" in takes:
            added.add_argument("policy", metavar="POLICY", help="a policy file, or a run's folder for its best")
        if "controller" in takes:
            added.add_argument("policy", metavar="POLICY", help="a policy or a run; with ENV also pi or FILE.py:NAME")
        if "run" in takes:
            added.add_argument("run", metavar="RUN_DIR", type=Path)
        if "params" in takes:
            added.add_argument("--params", metavar="FILE", help="default: params.py, if this folder has one")
            added.epilog = usual_settings_help(for_play=handler is _play)
            added.formatter_class = argparse.RawDescriptionHelpFormatter
        if "scoring" in takes:
            added.add_argument("--params", metavar="FILE", help="a params file with objects that the run needs")
            added.add_argument("--against", metavar="RIVAL", help="pi, FILE.py:NAME or a policy, on the same episodes")
            added.add_argument("--vary", metavar="NAME=[A,B]", action="append", default=[], help=_VARY_HELP)
            added.add_argument("--margins", action="store_true", help="find the gain and dead time that it tolerates")
            added.add_argument("--seed", metavar="S", type=int, default=0, help="the first episode's; default: 0")
        if "params" in takes or "scoring" in takes:
            added.add_argument("settings", metavar="NAME=VALUE", nargs="*", default=[])
        if "json" in takes:
            added.add_argument("--json", action="store_true", help="print the result as JSON")
        return added

    command(_init)
    for handler in (_check, _train, _play):
        command(handler, "params")
    evaluate = command(_evaluate, "controller", "scoring", "json")
    report = command(_report, "run", "scoring")
    report.add_argument("--output", metavar="FILE", required=True, type=Path, help="a .html")
    sweep = command(_sweep, "params", "json")
    sweep.add_argument("--seeds", metavar="N", type=int, default=3, help="runs of each combination; default: 3")
    sweep.add_argument("--vary", metavar="NAME=[A,B]", action="append", default=[], help="may be repeated")
    sweep.add_argument("--output", metavar="DIR", type=Path, help="default: data/ENV/sweep")
    sweep.add_argument("--jobs", metavar="N", type=int, help="runs at once; default: as many as fit")
    sweep.add_argument("--score", choices=("best", "last"), default="best", help="each run's policy; default: best")
    for scoring, count in ((evaluate, 100), (report, 20), (sweep, 30)):
        scoring.add_argument("--episodes", metavar="N", type=int, default=count, help=f"to score on; default: {count}")
    export = command(_export, "policy")
    export.add_argument("--format", required=True, type=str.lower, choices=_FORMATS)
    export.add_argument("--output", metavar="PATH", required=True, type=Path)
    plot = command(_plot)
    plot.add_argument("runs", metavar="[NAME=]FOLDER", nargs="+", help="a run or a folder of runs, and its label")
    plot.add_argument("--output", metavar="FILE", required=True, type=Path, help="a .png, .svg or .pdf")
    plot.add_argument("--x", choices=("steps", "seconds"), default="steps", help="the horizontal axis; default: steps")
    plot.add_argument("--y", metavar="COLUMN", default="mean_return", help="of eval.csv; default: mean_return")
    plot.add_argument("--band", choices=("range", "ci"), default="range", help=_BAND_HELP)
    plot.add_argument("--aggregate", action="store_true", help="one panel for all tasks, each scaled from 0 to 1")
    return parser


def _read(options: argparse.Namespace, implicit_params: bool = True) -> tuple[dict[str, Any], ...]:
    """train_params, play_params and the command line's settings.

    With `implicit_params`, this folder's params.py is read even if --params names no file.
    """
    from d4pg.config.params_file import parse_assignments, read_params

    train_params, play_params = read_params(options.params) if implicit_params or options.params else ({}, {})
    return train_params, play_params, parse_assignments(options.settings)


def _init(options: argparse.Namespace) -> None:
    """Write a short params.py into this folder."""
    from d4pg.commands.init import params_template

    try:
        with open("params.py", "x", encoding="utf-8") as file:
            file.write(params_template())
    except FileExistsError:
        raise Refusal("params.py already exists here. Edit it, or move it away first.") from None
    print("Wrote params.py. Set ENV in it, then run `d4pg train`.")


def _check(options: argparse.Namespace) -> None:
    """Try the environment, and say what it is and what is wrong with it."""
    from d4pg.commands.check import check

    in_file, _, typed = _read(options)
    check(in_file | typed)


def _train(options: argparse.Namespace) -> None:
    """Train a policy."""
    from d4pg.commands.train import launch
    from d4pg.networks.startup import OPTIONAL_IMPORTS

    in_file, _, typed = _read(options)
    launch(in_file | typed, _STARTED, hide=OPTIONAL_IMPORTS)


def _play(options: argparse.Namespace) -> None:
    """Play a saved policy and record it."""
    from d4pg.commands.play.play import play

    play(*_read(options))


def _request(options: argparse.Namespace) -> "Request":
    """The episodes and the plants that the options of `evaluate` or `report` ask for."""
    from d4pg.commands.evaluate import request_for
    from d4pg.config.params_file import parse_assignments

    vary = parse_assignments(options.vary)
    if len(vary) < len(options.vary):
        raise Refusal('--vary names the same thing twice. Give its values in one list, as in --vary "dead_time=[0,2]".')
    return request_for(options.episodes, options.seed, vary, options.margins)


def _evaluate(options: argparse.Namespace) -> None:
    """Score a policy or a controller on fresh episodes."""
    from d4pg.commands.evaluate import print_scores

    (in_file, _, typed), request = _read(options, implicit_params=False), _request(options)
    print_scores(options.policy, options.against, request, typed, in_file, options.json)


def _report(options: argparse.Namespace) -> None:
    """Write one page about a run: its verdict, control figures, responses and margins."""
    from d4pg.commands.report import report

    (in_file, _, typed), request = _read(options, implicit_params=False), _request(options)
    report(user_path(options.run), user_path(options.output), request, options.against, typed, in_file)


def _sweep(options: argparse.Namespace) -> None:
    """Train on several seeds and combinations of settings, and compare them."""
    from d4pg.commands.sweep import Sweep, in_words

    in_file, _, typed = _read(options)
    sweep = Sweep(in_file, typed, options.vary, options.output, options.episodes, options.score)
    results = sweep.run(options.seeds, options.jobs)
    print(json.dumps(results) if options.json else in_words(results))


def _export(options: argparse.Namespace) -> None:
    """Write a policy for deployment."""
    from d4pg.commands.export.export import export

    export(options.policy, options.format, options.output)


def _plot(options: argparse.Namespace) -> None:
    """Draw learning curves."""
    from d4pg.commands.plot import plot

    plot(options.runs, user_path(options.output), options.x, options.y, options.band, options.aggregate)
