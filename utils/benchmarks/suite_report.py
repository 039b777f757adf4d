"""The suite's results as tables: one for each group, with the median and then every seed."""

import math
import statistics
from collections.abc import Callable
from pathlib import Path

from d4pg.files import Json
from utils.benchmarks import measuring
from utils.benchmarks.cases import GROUPS

Runs = dict[tuple[str, int], Json]  # by case and seed


def _against(key: str) -> Callable[[Json, Runs], float | None]:
    return lambda run, _: run[key] / run["yardstick"][key] if "yardstick" in run else None


def _steps_to_match(run: Json, runs: Runs) -> float | None:
    """Until an evaluation is as good as the controller's, or as the last of a run from nothing."""
    task, _, kind = run["case"].rpartition("-")
    guided, alone = (runs.get((f"{task}-{own}", run["seed"]), {}) for own in ("guided", "alone"))
    mark = guided.get("controller", alone["curve"][-1][1] if alone else None)
    if mark is None or kind == "residual" or (kind == "alone" and not guided):
        return None
    return next((steps for steps, score in run["curve"] if score >= mark), math.inf)


def _worst(run: Json, _: Runs) -> float | None:
    return min(score for _, score in run["curve"]) / run["controller"] if run["case"].endswith("-residual") else None


_RETURN = {"Return": lambda run, _: run["mean"]}
_COST = {"Cost ratio": _against("mean")}
_PLANTS = _COST | {"Action change ratio": _against("action_change")}
_COLUMNS: dict[str, dict] = {
    "linear": _PLANTS,
    "plants": _PLANTS,
    "nonlinear": {"Cost ratio": lambda run, _: run["over_optimum"]},
    "head-start": _RETURN | _COST | {"Steps to match": _steps_to_match, "Worst evaluation": _worst},
    "spaces": _RETURN | {"Success": lambda run, _: run.get("success_rate")},
}


def _cell(numbers: list[float]) -> str:
    def text(number: float) -> str:
        return "never" if number == math.inf else f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"

    each = ", ".join(map(text, numbers))
    return f"**{text(statistics.median(numbers))}** ({each})" if len(numbers) > 1 else each


def report(path: Path) -> None:
    everything = sorted(measuring.read_results(path), key=lambda run: run["seed"])
    for changes in dict.fromkeys(str(run["changes"]) for run in everything):
        runs = {(run["case"], run["seed"]): run for run in everything if str(run["changes"]) == changes}
        costs: dict[str, float] = {}
        for group, cases in GROUPS.items():
            if not any(case in cases for case, _ in runs):
                continue
            columns = _COLUMNS.get(group, _RETURN) | {"CPU minutes": lambda run, _: run["cpu_seconds"] / 60}
            print(f"\n{group}, with {changes}\n\n| Case | Steps | {' | '.join(columns)} |")
            print("| --- " * (2 + len(columns)) + "|")
            for name in cases:
                if own := [run for run in runs.values() if run["case"] == name]:
                    found = [[n for run in own if (n := get(run, runs)) is not None] for get in columns.values()]
                    print(f"| {name} | {own[0]['curve'][-1][0]:,} | {' | '.join(map(_cell, found))} |")
                    costs |= {name: statistics.median(found[0])} if _COLUMNS.get(group) is _PLANTS else {}
        if costs:
            mean, worst = statistics.geometric_mean(costs.values()), max(costs, key=costs.__getitem__)
            print(f"\nThe geometric mean of {len(costs)} plants' cost ratios is {mean:.2f}, and the worst is {worst}.")
