"""The manual's commands and scripts, as they stand in it but with smaller budgets."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, cli, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    shutil.copy(ROOT / "utils/env_wrapper.py", "crane.py")
    text = re.sub(r"MAX_ENV_STEPS=\d+", "MAX_ENV_STEPS=600", (ROOT / "docs" / page).read_text())
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def test_the_crane_goes_from_check_to_a_report_and_a_header():
    said = ""
    for line in "".join(blocks("crane.md", "sh")).splitlines():
        _, *words = shlex.split(line)
        result = cli(*words, *["--episodes=2"] * (words[0] in ("evaluate", "report")))
        assert result.returncode == 0, result.stderr
        said += result.stdout
    assert said.count("the difference is") == 2 and "crane_step(" in Path("crane.h").read_text()
    assert "<img" in Path("crane.html").read_text() and list(Path("nominal/videos").glob("*.gif"))


def test_the_optuna_example_runs_and_a_trial_can_be_pruned():
    script = blocks("python.md", "python")[-1].replace("n_trials=10", "n_trials=2").replace("=10000", "=200")
    script = script.replace("MedianPruner(n_startup_trials=1)", "ThresholdPruner(upper=1)").replace("=20)", "=2)")
    script = script.replace("trial.report(row[", "trial.report(1e9 * trial.number + row[")
    result = python(script.replace("SMOOTHNESS=smoothness", "NUM_EPS_EVAL=1, ALGO='PPO', ROLLOUT_STEPS=200"))
    assert "SMOOTHNESS" in result.stdout and "Trial 1 pruned" in result.stderr, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", own.lower()).replace(" ", "-") for own in headings], anchor
