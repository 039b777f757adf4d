"""The plants and tasks by which D4PG's defaults are judged. It runs what is not yet in its file.

python -m utils.benchmarks suite [GROUP_OR_CASE ...] [--seeds 0 1 2] [--jobs 2] [--set NAME=VALUE ...]
python -m utils.benchmarks suite --report
"""

import argparse
import itertools
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import d4pg
from d4pg.config.params_file import parse_assignments
from d4pg.files import Json
from utils.benchmarks import measuring
from utils.benchmarks.cases import CASES, GROUPS
from utils.benchmarks.nonlinear_plants import PLANTS, cost_ratio
from utils.benchmarks.suite_report import report

_KEPT = ("mean", "action_change", "terminated", "success_rate", "over_optimum")


def run(name: str, seed: int, changes: Json, keep: Path | None) -> Json:
    """Scores last.npz on episodes that training never saw."""
    case = CASES[name]
    settings = {"ENV": case.env, "MAX_ENV_STEPS": case.steps, **case.settings, **changes}
    settings.setdefault("EVAL_EVERY", settings["MAX_ENV_STEPS"] // case.evaluations)
    with tempfile.TemporaryDirectory() as scratch:
        run_dir = Path(scratch, "run")
        settings |= case.prepare(Path(scratch), seed) if case.prepare else {}
        result = measuring.train(run_dir, **settings, RANDOM_SEED=seed)
        if keep:
            shutil.copytree(
                run_dir, keep / f"{name}_{seed}", ignore=shutil.ignore_patterns("checkpoints"), dirs_exist_ok=True
            )
        arguments = [f"{key}={settings[key]}" for key in ("ENV", "CONTROLLER") if key in settings]
        arguments += ["--against", case.yardstick] if case.yardstick else []
        scores = measuring.evaluate(run_dir / "policies" / "last.npz", case.episodes, *arguments, "NUM_AGENTS=1")
        rows = measuring.evaluations(run_dir)
        if name in PLANTS:
            scores["over_optimum"] = cost_ratio(name, d4pg.load_policy(run_dir / "policies" / "last.npz"))
    record = {"case": name, "seed": seed, "changes": changes, **_rounded(scores)}
    record |= {"yardstick": _rounded(scores["against"])} if "against" in scores else {}
    record |= {"controller": round(rows[-1]["controller_return"], 4)} if "controller_return" in rows[-1] else {}
    record |= {
        "findings": [finding["kind"] for finding in result["findings"]],
        "cpu_seconds": round(result["cpu_seconds"]),
    }
    return record | {"curve": [[row["env_steps"], float(f"{row['mean_return']:.4g}")] for row in rows]}


def _rounded(scores: Json) -> Json:
    return {key: float(f"{scores[key]:.4g}") for key in _KEPT if scores.get(key) is not None}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="GROUP_OR_CASE", help=", ".join([*GROUPS, *CASES]))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--jobs", type=int, default=1, help="runs at once")
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help="changes to the defaults")
    parser.add_argument("--output", type=Path, default=measuring.RESULTS / "suite.jsonl")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the runs")
    parser.add_argument("--report", action="store_true")
    options = parser.parse_args()
    if options.report:
        return report(options.output)
    names = [name for given in options.names or ["linear", "plants", "short"] for name in GROUPS.get(given, [given])]
    changes = parse_assignments(options.set)
    done = {(own["case"], own["seed"]) for own in measuring.read_results(options.output) if own["changes"] == changes}
    wanted = [(name, seed) for seed, name in itertools.product(options.seeds, names) if (name, seed) not in done]

    def measure(job: tuple[str, int]) -> None:
        measuring.append_result(options.output, run(*job, changes, options.keep))

    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(measure, wanted))


if __name__ == "__main__":
    main()
