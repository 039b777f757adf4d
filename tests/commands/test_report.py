import json
from html.parser import HTMLParser
from pathlib import Path

import pytest
from policies import task_of
from scored import Lag, Marked, save_idle_policy

from d4pg.acting.jobs import Episode, LimitResult
from d4pg.cli import main
from d4pg.commands.report.report import report as write_report
from d4pg.control.signoff.contenders import Contender
from d4pg.control.signoff.margins import Margins
from d4pg.control.signoff.scores import scores_of
from d4pg.control.signoff.trial import Request, Side
from d4pg.control.signoff.verdict import verdict

HOT, COOL = ({"wall": LimitResult(value > 300, value, value - 300)} for value in (310, 290))
AMPLE, THIN = Margins(50, (0.5, 2.0), 6), Margins(50, (0.5, 1.1), 6)


def side(name, returns, margins=None, travel=0.01, last=None, **fields):
    """`last` holds the fields in which the last episode differs."""
    fields |= {"steps": 10, "ending": "time_limit", "action_change": travel, "tripped": False}
    episodes = [Episode(total_reward=each, **fields) for each in returns[:-1]]
    episodes.append(Episode(total_reward=returns[-1], **fields | (last or {})))
    task = task_of(step_seconds=2.0)
    return Side(Contender(name, None, task.preprocessing), task, 10, episodes, margins=margins)


@pytest.mark.parametrize(
    ("policy", "grade", "sentence"),
    [
        (
            side("policy", [-7.5] * 4, AMPLE, travel=0.012, limits=COOL),
            "good",
            "The policy is better than the PI: its cost is 25% (+/-0%) lower, with 120% of the PI's actuator travel; "
            "it keeps every limit; its margins hold (50% to 200% of the actuator's gain, "
            "and extra dead time up to 12 s).",
        ),
        (side("policy", [-12] * 4, AMPLE), "bad", "The policy is worse than the PI: its cost is 20% (+/-0%) higher"),
        (side("policy", [-7, -12, -7, -12]), "plain", "not clearly different from the PI"),
        (side("policy", [-5] * 4, THIN), "caution", "its margins are thin (50% to 110% of"),
        (side("policy", [-5] * 4, travel=0.09), "caution", "with 900% of the PI's actuator travel"),
        (
            side("policy", [-5] * 4, limits=COOL, last={"limits": HOT}),
            "bad",
            "The policy fails: it breaks the limit on wall in 25% of episodes (the PI in 0%)",
        ),
        (side("policy", [-5] * 4, last={"ending": "non_finite"}), "bad", "fails: it blows up"),
        (side("policy", [-5] * 4, last={"tripped": True}), "bad", "fails: it trips the plant in 25%"),
    ],
)
def test_the_verdict_is_green_only_if_nothing_speaks_against_the_policy(policy, grade, sentence):
    sides = [policy, side("PI", [-10] * 4, limits=COOL)]
    found = verdict(sides, scores_of(sides, Request(range(4))))
    assert found.grade == grade and sentence in found.sentence


@pytest.mark.parametrize(
    ("cost", "grade", "words"), [(5, "good", "better"), (10, "good", "safer"), (12, "caution", "safer")]
)
def test_a_rival_gains_nothing_by_breaking_a_limit(cost, grade, words):
    sides = [side("policy", [-cost] * 4, limits=COOL), side("PI", [-10] * 4, limits=HOT)]
    found = verdict(sides, scores_of(sides, Request(range(4))))
    assert found.grade == grade and found.sentence.startswith(f"The policy is {words} than the PI")
    assert "the PI breaks the limit on wall in 100% of episodes; the policy's cost is" in found.sentence


def test_the_verdict_tells_of_varied_plants_on_which_the_policy_fails_or_loses():
    policy, rival = side("policy", [-5] * 4, limits=COOL), side("PI", [-10] * 4, limits=COOL)
    policy.varied = [side("", [cost] * 4, limits=wall).nominal for cost, wall in ((-5, HOT), (-30, COOL), (-5, COOL))]
    rival.varied = [rival.nominal] * 3
    request = Request(range(4), [{"dead_time": steps} for steps in range(3)])
    found = verdict([policy, rival], scores_of([policy, rival], request))
    assert found.grade == "caution" and "on 1 of 3 varied plants it breaks a limit" in found.sentence
    assert "on 1 of 3 varied plants it is worse than the PI" in found.sentence


def write_run(env=Lag, arguments=None, status="finished", error=None, **preprocessing):
    save_idle_policy("run/policies/best.npz", env, arguments, **preprocessing)
    Path("run/config.json").write_text(json.dumps({"ENV": "scored:Lag", "ALGO": "D4PG", "ENV_KWARGS": arguments}))
    Path("run/result.json").write_text(json.dumps({"status": status, "env_steps": 200, "findings": [], "error": error}))
    Path("run/eval.csv").write_text("seconds,env_steps,mean_return\n1,100,-30\n2,200,-20\n")


def report(*words):
    assert main(["report", "run", "--output", "a.html", "--episodes", "3", "NUM_AGENTS=1", *words]) == 0
    return Path("a.html").read_text()


@pytest.mark.slow
def test_a_loops_report_opens_with_its_verdict_against_the_pi_and_states_its_plant():
    write_run(arguments={"api_token": "made-up-0123456789"}, tracking=(("level", "target"),))
    page = report("ENV=scored:Lag", "ENV_KWARGS={'size': 1.3}", "--vary", "dead_time=[1]")
    in_order = (
        '<p class="bad"><strong>The policy is worse than the PI',
        "&quot;size&quot;: 1.3}. This differs from training",
        "level: settling time (s)",
        "Signals against time",
        "Cost against actuator gain",
        "dead_time=1",
        "<h2>Training</h2>",
    )
    places = [page.index(words) for words in in_order]
    assert places == sorted(places) and 'class="good"' not in page and "made-up" not in page


@pytest.mark.slow
def test_a_report_stands_alone_and_keeps_the_users_text_as_text():
    write_run(Marked, {"note": "</td><script>alert(1)</script>"})
    write_report(Path("run"), Path("a.html"), Request(range(3)), None, {"ENV": Marked, "NUM_AGENTS": 1}, {})
    tags, parser, page = [], HTMLParser(), Path("a.html").read_text()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(page)
    assert not {"script", "link"} & {tag for tag, _ in tags}
    assert [attributes["src"][:14] for _, attributes in tags if "src" in attributes] == ["data:image/png"] * 2
    assert "&lt;script&gt;alert(1)" in page and "info/&lt;img src=x&gt;" in page


def test_a_failed_run_is_reported_as_such_even_with_no_policy():
    write_run(arguments={"api_token": "made-up-0123"}, status="failed", error="Traceback\n...\nmade-up-0123 expired")
    Path("run/policies/best.npz").unlink()
    assert main(["report", "run", "--output", "a.html"]) == 0
    page = Path("a.html").read_text()
    assert '<p class="bad"><strong>Training failed after 200 steps.' in page and "no findings" not in page
    assert "&lt;withheld&gt; expired" in page and "made-up" not in page and "Traceback" not in page


def test_a_file_that_is_no_report_is_left_alone():
    write_run()
    Path("mine.html").write_text("mine")
    assert main(["report", "run", "--output", "mine.html"]) == 2 and Path("mine.html").read_text() == "mine"


def test_a_loop_that_ends_sooner_than_its_rival_is_not_green():
    sides = [side("policy", [-2] * 4, last={"ending": "terminated", "steps": 2}), side("PI", [-10] * 4)]
    sides[0].task = task_of(step_seconds=2.0, tracking=((0, 1),))
    found = verdict(sides, scores_of(sides, Request(range(4))))
    assert found.grade == "caution" and "last only 80% as long as the PI's" in found.sentence
