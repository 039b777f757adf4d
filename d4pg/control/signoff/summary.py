"""Scores in words: the tables that `evaluate` prints and the report lays out, and the verdict."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from d4pg.control.signoff.margins import WIDEST_GAIN
from d4pg.control.signoff.playing import Assessment
from d4pg.control.signoff.scores import Scorecard, with_rival
from d4pg.files import Json

_MUCH_TRAVEL = 2.5  # times the rival's, which is clearly over the default budget
_MUCH_SOONER = 0.9  # of the length of the rival's episodes

Grade = Literal["good", "plain", "caution", "bad"]


class TextTable(NamedTuple):
    header: list[str]
    rows: list[list[str]]

    def __str__(self) -> str:
        lines = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("   ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def with_interval(scores: Json) -> str:
    """A mean and the half-width of its 95% interval, both to the third digit of that width."""
    mean, width = scores["mean"], scores["ci95"]
    if not width or not 1e-6 < width < 1e6:
        return f"{mean:.6g}" + ("" if width is None else f" +/- {width:.3g}")
    decimals = max(0, 2 - math.floor(math.log10(width)))
    return f"{mean:.{decimals}f} +/- {width:.{decimals}f}"


def percent(share: float) -> str:
    """A small share keeps a digit, so that one bad episode in a thousand does not read as 0%."""
    return f"{100 * share:.1g}%" if 0 < share < 0.0095 else f"{share:,.0%}"


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"


def label(found: Assessment) -> str:
    name = found.candidate.name
    return name[0].upper() + name[1:]


def gain_margin(found: Assessment) -> str:
    if not (found.margins and found.margins.gain):
        return "none"
    low, high = found.margins.gain
    return f"{low:.0%}{' or less' * (low <= 1 / WIDEST_GAIN)} to {high:.0%}{' or more' * (high >= WIDEST_GAIN)}"


def dead_time_margin(found: Assessment) -> str:
    if not found.margins or not (steps := found.margins.dead_time):
        return "none"
    seconds = found.task.period
    length = f"{steps * seconds:.4g} s" if seconds else f"{steps} step{'s' * (steps != 1)}"
    return f"{length} or more" if steps == found.margins.longest_dead_time else f"up to {length}"


def overall_table(both: Sequence[Assessment], scores: Scorecard) -> TextTable:
    """A column for each candidate, and a row for each score that is not about one tracked signal."""
    cards = with_rival(scores)
    rows = []

    def add(title: str, field: str, as_share: bool = False) -> None:
        if any(field in each for each in cards):
            show = percent if as_share else number
            rows.append([title, *(show(each[field]) if field in each else "-" for each in cards)])

    rows.append(["Mean return", *map(with_interval, cards)])
    add("Lowest return", "min")
    add("Travel per step" + ", in half ranges" * (not both[0].task.actions.choices), "action_change")
    add("Time with an actuator at a bound", "saturated", as_share=True)
    if any(each.terminated or each.non_finite for each in cards):
        add("Steps in an episode", "episode_steps")
    add("Episodes that succeed", "success_rate", as_share=True)
    for title, field in (("Episodes that terminate", "terminated"), ("Episodes that blow up", "non_finite")):
        if any(each.get(field) for each in cards):
            add(title, field, as_share=True)
    for signal, bounds in both[0].task.preprocessing.limits or ():
        results = [each.get("limits", {}).get(str(signal)) for each in cards]
        broken = (percent(result.violated) if result else "-" for result in results)
        rows.append([f"Episodes with {signal} {_beyond(*bounds)}", *broken])
        rows.append([f"Worst value of {signal}", *(number(result and result.worst) for result in results)])
    if "stable" in scores:
        rows.append(["Comes to rest", *map(_comes_to_rest, cards)])
    if both[0].margins:
        rows.append(["Margin: actuator gain", *map(gain_margin, both)])
        rows.append(["Margin: extra dead time", *map(dead_time_margin, both)])
    shown = {"info/disturbances", *(f"info/{name}" for name in scores.get("limits", ()))}
    for field in scores:
        if field.startswith("info/") and not field.startswith("info/true/") and field not in shown:
            add(field, field)
    return TextTable(["", *map(label, both)], rows)


def _comes_to_rest(scores: Scorecard) -> str:
    return {True: "yes", False: "no", None: "not known"}[scores.stable]


def _beyond(low: float | None, high: float | None) -> str:
    return " or ".join(f"{word} {bound:g}" for word, bound in (("below", low), ("above", high)) if bound is not None)


def tracking_table(both: Sequence[Assessment], scores: Scorecard) -> TextTable:
    """The control figures of each tracked signal: the candidates' means, how those differ, and their worsts."""
    time = "s" if both[0].task.period else "steps"
    cards = with_rival(scores)
    titles = {
        "iae": f"integral of absolute error (unit x {time})",
        "overshoot": "overshoot",
        "settling_time": f"settling time ({time})",
        "offset": "offset",
    }
    means, worsts = ([f"{label(each)}, {which}" for each in both] for which in ("mean", "worst"))
    table = TextTable(["", *means, *["Difference"] * (len(both) - 1), *worsts], [])
    for key, signal in zip(scores.tracking, both[0].task.tracked, strict=True):
        for field, title in titles.items():
            figures = [each.tracking[key][field] for each in cards]
            cells = [number(figure.mean) for figure in figures]
            cells += [_change(figures[0].mean, theirs.mean) for theirs in figures[1:]]
            table.rows.append([f"{signal.name}: {title}", *cells, *(number(figure.worst) for figure in figures)])
        if any(unsettled := [each.unsettled[key] for each in cards]):
            row = [f"{signal.name}: set-point steps that never settle", *(percent(share or 0) for share in unsettled)]
            table.rows.append(row + [""] * (len(table.header) - len(row)))
    return table


def _change(ours: float | None, theirs: float | None) -> str:
    return f"{ours / theirs - 1:+,.0%}" if ours is not None and theirs else "-"


def _mean_iae(signal: str, scores: Scorecard) -> str:
    return number(scores.tracking[signal].iae.mean)


def varied_table(both: Sequence[Assessment], scores: Scorecard, shown: Callable[[Json], Json] = dict) -> TextTable:
    """A row for each changed plant. `shown` gives what may be shown of a plant's arguments."""
    columns = {"return": with_interval, "travel": lambda each: number(each.action_change)}
    for key in scores.get("tracking", ()):
        columns[f"IAE of {key}"] = functools.partial(_mean_iae, key)
    if not all(each.get("stable", True) for row in scores.varied for each in with_rival(row)):
        columns["comes to rest"] = _comes_to_rest
    if "limits" in scores:
        columns["limit broken"] = lambda each: percent(each.get("violated", 0))
    if any(each.non_finite for row in scores.varied for each in with_rival(row)):
        columns["blown up"] = lambda each: percent(each.non_finite)
    rows = [
        [
            ", ".join(f"{name}={value}" for name, value in shown(row.plant).items()),
            *(show(each) for show in columns.values() for each in with_rival(row)),
        ]
        for row in scores.varied
    ]
    return TextTable(["Plant", *(f"{label(each)}, {title}" for title in columns for each in both)], rows)


class Verdict(NamedTuple):
    grade: Grade
    headline: str  # such as "The policy is better than the PI"
    reasons: str

    @property
    def sentence(self) -> str:
        return f"{self.headline}: {self.reasons}"


def verdict(both: Sequence[Assessment], scores: Scorecard) -> Verdict:
    """Grades the first candidate. It is "bad" if it has a fault, and else as it stands against its rival.

    A grade other than "bad" becomes "caution" if the candidate is not robust, or wears the actuators.
    """
    name = both[0].candidate.name
    rival = f"the {both[-1].candidate.name}"
    theirs = scores.get("against")
    travel = _travel_ratio(both, scores)
    faults = _faults(scores, theirs, rival) or _ends_sooner(both, scores, rival)
    their_faults = _faults(theirs, scores) if theirs and not faults else []

    grade: Grade = "plain"
    standing = "has no rival here"
    clauses = [f"its mean return is {with_interval(scores)}"]
    if theirs:
        grade, relation = _standing(scores, rival_has_faults=bool(their_faults))
        standing = f"is {relation} {rival}"
        whose = f"the {name}'s" if their_faults else "its"
        clauses = [*(f"{rival} {fault}" for fault in their_faults), f"{whose} {_difference(scores, rival, travel)}"]
    if faults:
        grade = "bad"
        standing = "fails"
        clauses = [f"it {fault}" for fault in faults] + clauses
    elif "limits" in scores:
        clauses.append("it keeps every limit" + " on the nominal plant" * ("varied" in scores))

    is_robust, on_robustness = _robustness(both[0], scores, rival)
    if grade != "bad" and (not is_robust or (travel or 0) > _MUCH_TRAVEL):
        grade = "caution"
    return Verdict(grade, f"The {name} {standing}", f"{'; '.join(clauses + on_robustness)}.")


def _faults(scores: Scorecard, others: Scorecard | None, others_name: str | None = None) -> list[str]:
    """What a candidate does that no return makes up for. With `others_name`, broken limits stand beside the other's."""
    others = others or Scorecard()
    found = []
    if scores.non_finite:
        found.append(f"blows up, to numbers that are not finite, in {percent(scores.non_finite)} of episodes")
    elif scores.get("stable") is False and "tracking" in scores:  # without set-points it may not be meant to rest
        found.append("is unstable, and does not come to rest")
    for name, limit in scores.get("limits", {}).items():
        if limit.violated:
            same = others_name and others.get("limits", {}).get(name)
            beside = f" ({others_name} in {percent(same.violated)})" if same else ""
            found.append(f"breaks the limit on {name} in {percent(limit.violated)} of episodes{beside}")
    if scores.get("tripped", 0) > others.get("tripped", 0):  # and so stops paying costs
        found.append(f"trips the plant in {percent(scores.tripped)} of episodes")
    return found


def _ends_sooner(both: Sequence[Assessment], scores: Scorecard, rival: str) -> list[str]:
    """The fault of a loop that pays its costs for fewer steps than its rival, though no episode looks like a trip."""
    pairs = zip(with_rival(scores), both, strict=True)
    lengths = [card.episode_steps * each.task.preprocessing.action_repeat for card, each in pairs]
    pays_costs = both[0].task.tracked and scores.max < 0 and not scores.get("success_rate")
    if not (pays_costs and scores.terminated and lengths[0] < _MUCH_SOONER * lengths[-1]):
        return []
    return [
        f"ends its episodes after only {percent(lengths[0] / lengths[-1])} of {rival}'s steps, which lowers their cost"
    ]


def _standing(scores: Scorecard, rival_has_faults: bool) -> tuple[Grade, str]:
    """A good grade needs the whole interval, and a bad one only the mean, so that few episodes never flatter."""
    gap = scores.difference.mean
    width = math.inf if scores.difference.ci95 is None else scores.difference.ci95
    if gap > width:
        return "good", "better than"
    if rival_has_faults:  # so its return was not fairly earned
        return "good" if gap >= width else "caution", "safer than"
    if gap < 0:
        return "bad", "worse than" if -gap > width else "no better than"
    return "plain", "not clearly different from"


def _robustness(found: Assessment, scores: Scorecard, rival: str) -> tuple[bool, list[str]]:
    """Whether it stood up to whichever margins and varied plants were asked for, and the clauses that say so."""
    doubts, clauses = [], []
    if (margins := found.margins) and margins.gain:
        delay = f"extra dead time {dead_time_margin(found)}" if margins.dead_time else "no extra dead time"
        reach = f"({gain_margin(found)} of the actuator's gain, and {delay})"
        if margins.are_ample:
            clauses.append(f"its margins hold {reach}")
        else:
            doubts.append(f"its margins are thin {reach}")
    elif scores.get("stable", True) is None:
        doubts.append("its stability could not be shown")
    elif margins:
        doubts.append("it has no margins")
    rows = scores.get("varied", ())
    failures = losses = 0
    for row in rows:
        theirs = row.get("against")
        if _faults(row, theirs) or not row.get("stable", True):
            failures += 1
        elif theirs and _standing(row, bool(_faults(theirs, row)))[0] == "bad":
            losses += 1
    counts = {"breaks a limit, trips or does not come to rest": failures, f"is worse than {rival}": losses}
    doubts += [f"on {count} of {len(rows)} varied plants it {words}" for words, count in counts.items() if count]
    return not doubts, clauses + doubts


def _difference(scores: Scorecard, rival: str, travel: float | None) -> str:
    """The gap to the rival in words: in percent of its cost or return, unless the two differ in sign."""
    ours, theirs, width = scores.mean, scores.against.mean, scores.difference.ci95
    if theirs == 0 or ours * theirs < 0:
        text = f"return is {ours:.4g} against {theirs:.4g}"
    else:
        noun, ratio = "cost" if theirs < 0 else "return", ours / theirs
        interval = "" if width is None else f" (+/-{percent(width / abs(theirs))})"
        text = f"{noun} is {percent(abs(ratio - 1))}{interval} {'higher' if ratio > 1 else 'lower'}"
    return text if travel is None else f"{text}, with {percent(travel)} of {rival}'s actuator travel"


def _travel_ratio(both: Sequence[Assessment], scores: Scorecard) -> float | None:
    """The first candidate's travel per simulator step, as a multiple of its rival's."""
    if "against" not in scores or not scores.against.action_change or both[0].task.actions.choices:
        return None
    ours, theirs = (each.task.preprocessing.action_repeat for each in both)
    return (scores.action_change / ours) / (scores.against.action_change / theirs)
