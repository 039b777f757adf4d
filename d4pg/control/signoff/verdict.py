"""One sentence that says whether a policy is better than its rival, and whether it is fit to install."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from d4pg.control.signoff.scores import Scores, each_side
from d4pg.control.signoff.tables import dead_time_margin, gain_margin, percent, with_interval
from d4pg.control.signoff.trial import Side

_MUCH_TRAVEL = 2.5  # times the rival's: clearly over the default budget, which is 2
_MUCH_SOONER = 0.9  # of the length of the rival's episodes

Grade = Literal["good", "plain", "caution", "bad"]


class Verdict(NamedTuple):
    grade: Grade
    headline: str  # such as "The policy is better than the PI"
    reasons: str

    @property
    def sentence(self) -> str:
        return f"{self.headline}: {self.reasons}"


def verdict(sides: Sequence[Side], scores: Scores) -> Verdict:
    """Grades the first side: "good" only if it is clearly better, and nothing else speaks against it."""
    ours, rival, theirs = sides[0], f"the {sides[-1].contender.name}", scores.get("against")
    faults, travel = _faults(scores, theirs, rival), _travel_ratio(sides, scores)
    their_faults = [f"{rival} {fault}" for fault in _faults(theirs, scores, None)] if theirs and not faults else []
    grade: Grade
    if theirs is None:
        grade, standing, clauses = "plain", "has no rival here", [f"its mean return is {with_interval(scores)}"]
    else:
        grade, relation = _standing(scores)
        if their_faults and grade != "good":  # the rival's return was not fairly earned
            grade, relation = "caution" if grade == "bad" else "good", "safer than"
        whose = f"the {ours.contender.name}'s" if their_faults else "its"
        standing, clauses = f"is {relation} {rival}", [*their_faults, f"{whose} {_difference(scores, rival, travel)}"]
    if faults:
        grade, standing, clauses = "bad", "fails", [f"it {fault}" for fault in faults] + clauses
    elif "limits" in scores:
        clauses.append("it keeps every limit" + " on the nominal plant" * ("varied" in scores))
    if (margins := ours.margins) and margins.gain:
        delay = f"extra dead time {dead_time_margin(ours)}" if margins.dead_time else "no extra dead time"
        reach = f"{gain_margin(ours)} of the actuator's gain, and {delay}"
        clauses.append(f"its margins {'hold' if margins.are_ample else 'are thin'} ({reach})")
    doubts = _on_varied_plants(scores.get("varied", ()), rival)
    doubts += _ends_sooner(sides, scores, rival) if theirs and not faults else []
    clauses += doubts
    if grade != "bad" and (doubts or (margins and not margins.are_ample) or (travel or 0) > _MUCH_TRAVEL):
        grade = "caution"
    return Verdict(grade, f"The {ours.contender.name} {standing}", f"{'; '.join(clauses)}.")


def _faults(scores: Scores, others: Scores | None, others_name: str | None) -> list[str]:
    """What one side does that no return makes up for. With `others_name`, broken limits are set beside the other's."""
    others, found = others or Scores(), []
    if scores.non_finite:
        found.append(f"blows up, to numbers that are not finite, in {percent(scores.non_finite)} of episodes")
    for name, limit in scores.get("limits", {}).items():
        if limit.violated:
            same = others_name and others.get("limits", {}).get(name)
            beside = f" ({others_name} in {percent(same.violated)})" if same else ""
            found.append(f"breaks the limit on {name} in {percent(limit.violated)} of episodes{beside}")
    if scores.get("tripped", 0) > others.get("tripped", 0):  # and so stops paying costs
        found.append(f"trips the plant in {percent(scores.tripped)} of episodes")
    return found


def _ends_sooner(sides: Sequence[Side], scores: Scores, rival: str) -> list[str]:
    """A clause for a loop that pays its costs for fewer steps than its rival, even if no episode looks like a trip."""
    ours, theirs = (
        each.episode_steps * side.task.preprocessing.action_repeat
        for each, side in zip(each_side(scores), sides, strict=True)
    )
    pays_costs = sides[0].task.tracked and scores.max < 0 and not scores.get("success_rate")
    if not (pays_costs and scores.terminated and ours < _MUCH_SOONER * theirs):
        return []
    return [f"its episodes last only {percent(ours / theirs)} as long as {rival}'s, which lowers their cost"]


def _on_varied_plants(rows: Sequence[Scores], rival: str) -> list[str]:
    """A clause for the plants of --vary on which the first side fails, and one for those on which it loses."""
    failures = losses = 0
    for row in rows:
        theirs = row.get("against")
        if _faults(row, theirs, None):
            failures += 1
        elif theirs and not _faults(theirs, row, None) and _standing(row)[0] == "bad":
            losses += 1
    counts = {"breaks a limit, trips or blows up": failures, f"is worse than {rival}": losses}
    return [f"on {count} of {len(rows)} varied plants it {words}" for words, count in counts.items() if count]


def _standing(scores: Scores) -> tuple[Grade, str]:
    gap, width = scores.difference.mean, scores.difference.ci95
    if width is None or abs(gap) <= width:
        return "plain", "not clearly different from"
    return ("good", "better than") if gap > 0 else ("bad", "worse than")


def _difference(scores: Scores, rival: str, travel: float | None) -> str:
    """The gap to the rival in words: in percent of its cost or return, unless the two differ in sign."""
    ours, theirs, width = scores.mean, scores.against.mean, scores.difference.ci95
    if theirs == 0 or ours * theirs < 0:
        text = f"return is {ours:.4g} against {theirs:.4g}"
    else:
        noun, ratio = "cost" if theirs < 0 else "return", ours / theirs
        interval = "" if width is None else f" (+/-{percent(width / abs(theirs))})"
        text = f"{noun} is {percent(abs(ratio - 1))}{interval} {'higher' if ratio > 1 else 'lower'}"
    return text if travel is None else f"{text}, with {percent(travel)} of {rival}'s actuator travel"


def _travel_ratio(sides: Sequence[Side], scores: Scores) -> float | None:
    """The first side's travel per simulator step, as a multiple of its rival's."""
    if "against" not in scores or not scores.against.action_change or sides[0].task.actions.choices:
        return None
    ours, theirs = (side.task.preprocessing.action_repeat for side in sides)
    return (scores.action_change / ours) / (scores.against.action_change / theirs)
