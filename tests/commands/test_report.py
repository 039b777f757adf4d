import json
from html.parser import HTMLParser
from pathlib import Path

import pytest
from policies import task_of
from scored import Lag, LinearLoop, Marked, Pid, in_this_process, save_idle_policy

from d4pg.acting.jobs import Episode, LimitResult
from d4pg.cli import main
from d4pg.commands.evaluate import print_scores
from d4pg.commands.report import _as_text
from d4pg.commands.report import report as write_report
from d4pg.control.signoff.margins import Margins
from d4pg.control.signoff.playing import Assessment, Candidate, PlantResult, Request
from d4pg.control.signoff.scores import scores_of
from d4pg.control.signoff.summary import verdict
from d4pg.files import to_json

HOT, COOL = ({"wall": LimitResult(value > 300, value, value - 300)} for value in (310, 290))
AMPLE, THIN = Margins(50, (0.5, 2.0), 6), Margins(50, (0.5, 1.1), 6)


def played(name, returns, margins=None, travel=0.01, last=None, **fields):
    """`last` holds the fields in which the last episode differs."""
    fields |= {"steps": 10, "ending": "time_limit", "action_change": travel, "tripped": False}
    episodes = [Episode(total_reward=each, **fields) for each in returns[:-1]]
    episodes.append(Episode(total_reward=returns[-1], **fields | (last or {})))
    task = task_of(step_seconds=2.0)
    return Assessment(Candidate(name, None, task.preprocessing), task, 10, PlantResult(episodes), margins=margins)


@pytest.mark.parametrize(
    ("policy", "grade", "sentence"),
    [
        (
            played("policy", [-7.5] * 4, AMPLE, travel=0.012, limits=COOL),
            "good",
            "The policy is better than the PI: its cost is 25% (+/-0%) lower, with 120% of the PI's actuator travel; "
            "it keeps every limit; its margins hold (50% to 200% of the actuator's gain, "
            "and extra dead time up to 12 s).",
        ),
        (played("policy", [-12] * 4, AMPLE), "bad", "The policy is worse than the PI: its cost is 20% (+/-0%) higher"),
        (played("policy", [-7, -14, -7, -14]), "bad", "no better than the PI"),
        (played("policy", [-5] * 4, Margins(50)), "caution", "it has no margins"),
        (played("policy", [-7, -12, -7, -12]), "plain", "not clearly different from the PI"),
        (played("policy", [-5] * 4, THIN), "caution", "its margins are thin (50% to 110% of"),
        (played("policy", [-5] * 4, travel=0.09), "caution", "with 900% of the PI's actuator travel"),
        (
            played("policy", [-5] * 4, limits=COOL, last={"limits": HOT}),
            "bad",
            "The policy fails: it breaks the limit on wall in 25% of episodes (the PI in 0%)",
        ),
        (played("policy", [-5] * 4, last={"ending": "non_finite"}), "bad", "fails: it blows up"),
        (played("policy", [-5] * 4, last={"tripped": True}), "bad", "fails: it trips the plant in 25%"),
    ],
)
def test_the_verdict_is_green_only_if_nothing_speaks_against_the_policy(policy, grade, sentence):
    both = [policy, played("PI", [-10] * 4, limits=COOL)]
    found = verdict(both, scores_of(both, Request(range(4))))
    assert found.grade == grade and sentence in found.sentence


@pytest.mark.parametrize(
    ("cost", "grade", "words"), [(5, "good", "better"), (10, "good", "safer"), (12, "caution", "safer")]
)
def test_a_rival_gains_nothing_by_breaking_a_limit(cost, grade, words):
    both = [played("policy", [-cost] * 4, limits=COOL), played("PI", [-10] * 4, limits=HOT)]
    found = verdict(both, scores_of(both, Request(range(4))))
    assert found.grade == grade and found.sentence.startswith(f"The policy is {words} than the PI")
    assert "the PI breaks the limit on wall in 100% of episodes; the policy's cost is" in found.sentence


@pytest.mark.parametrize("rivals_wall", [HOT, COOL])
@pytest.mark.parametrize("returns", [[-40, -90, -60, -70], [-11, -12, -10.5, -11], [-2, -9, -4, -5]])
def test_fewer_episodes_never_give_a_better_verdict(returns, rivals_wall):
    ranks = []
    for count in range(1, 5):
        both = [played("policy", returns[:count], limits=COOL), played("PI", [-10] * count, limits=rivals_wall)]
        ranks.append(
            ["bad", "caution", "plain", "good"].index(verdict(both, scores_of(both, Request(range(count)))).grade)
        )
    assert ranks == sorted(ranks) and (ranks[-1] == 3) == (returns[0] == -2)


@in_this_process
def test_an_unstable_loop_fails_though_it_beats_its_rival(capsys):
    settings = {"ENV": LinearLoop, "ENV_KWARGS": {"pole": 1, "rate": 0.01, "delay": 0}, "NUM_AGENTS": 1}
    print_scores(Pid(210, 0), Pid(1, 0), Request(range(2)), settings, {}, as_json=False)
    said = capsys.readouterr().out
    assert "The controller fails: it is unstable" in said and "lower" in said
    print_scores(Pid(1, 0), Pid(210, 0), Request(range(2)), settings, {}, as_json=False)
    assert "is safer than the other controller: the other controller is unstable" in capsys.readouterr().out


def test_the_verdict_tells_of_varied_plants_on_which_the_policy_fails_or_loses():
    policy, rival = played("policy", [-5] * 4, limits=COOL), played("PI", [-10] * 4, limits=COOL)
    policy.varied = [played("", [cost] * 4, limits=wall).nominal for cost, wall in ((-5, HOT), (-30, COOL), (-5, COOL))]
    rival.varied = [rival.nominal] * 3
    request = Request(range(4), [{"dead_time": steps} for steps in range(3)])
    found = verdict([policy, rival], scores_of([policy, rival], request))
    assert found.grade == "caution" and "on 1 of 3 varied plants it breaks a limit" in found.sentence
    assert "on 1 of 3 varied plants it is worse than the PI" in found.sentence


def write_run(env=Lag, arguments=None, status="finished", error=None, **preprocessing):
    save_idle_policy("run/policies/best.npz", env, arguments, **preprocessing)
    config = {"ENV": "scored:Lag", "ALGO": "D4PG", "ENV_KWARGS": arguments, "SHARED_KWARGS": ["note"]}
    Path("run/config.json").write_text(json.dumps(config))
    Path("run/result.json").write_text(json.dumps({"status": status, "env_steps": 200, "findings": [], "error": error}))
    Path("run/eval.csv").write_text("seconds,env_steps,mean_return\n1,100,-30\n2,200,-20\n")


def report(*words):
    assert main(["report", "run", "--output", "a.html", "--episodes", "3", "NUM_AGENTS=1", *words]) == 0
    return Path("a.html").read_text()


@pytest.mark.slow
@in_this_process
def test_a_loops_report_opens_with_its_verdict_against_the_pi_and_states_its_plant():
    write_run(arguments={"api_token": "made-up-0123456789"}, tracking=(("level", "target"),))
    page = report(
        "ENV=scored:Lag", "ENV_KWARGS={'size': 1.3}", "--vary", "dead_time=[1]", "--vary", "api_token=['made-up']"
    )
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


@in_this_process
def test_a_report_stands_alone_and_keeps_the_users_text_as_text():
    write_run(Marked, {"note": "</td><script>alert(1)</script>"})
    write_report(Path("run"), Path("a.html"), Request(range(3)), None, {"ENV": Marked, "NUM_AGENTS": 1}, {})
    tags, parser, page = [], HTMLParser(), Path("a.html").read_text()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(page)
    assert not {"script", "link"} & {tag for tag, _ in tags}
    assert [attributes["src"][:14] for _, attributes in tags if "src" in attributes] == ["data:image/png"] * 2
    assert "&lt;script&gt;alert(1)" in page and "info/&lt;img src=x&gt;" in page


def test_a_setting_is_shown_without_the_marks_that_store_its_tuples():
    assert _as_text(to_json([("wall", (None, 300))])) == '[["wall", [null, 300]]]'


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
    both = [played("policy", [-2] * 4, last={"ending": "terminated", "steps": 2}), played("PI", [-10] * 4)]
    both[0].task = task_of(step_seconds=2.0, tracking=((0, 1),))
    found = verdict(both, scores_of(both, Request(range(4))))
    assert found.grade == "bad" and "after only 80% of the PI's steps" in found.sentence
