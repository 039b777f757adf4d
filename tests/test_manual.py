"""The manual's commands and scripts, as they stand in it but with smaller budgets."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import heater_fmu
import pytest
from helpers import ENVIRONMENT, ROOT, cli, scalars

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    shutil.copy(ROOT / "utils/env_wrapper.py", "crane.py")
    text = re.sub(r"MAX_ENV_STEPS=\d+", "MAX_ENV_STEPS=600", (ROOT / "docs" / page).read_text())
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.mark.slow
def test_the_crane_goes_from_check_to_a_report_and_a_header():
    said = ""
    for line in "".join(blocks("crane.md", "sh")).splitlines():
        _, *words = shlex.split(line)
        result = cli(*words, *["--episodes=2"] * (words[0] in ("evaluate", "report")))
        assert result.returncode == 0, result.stderr
        said += result.stdout
    assert len(re.findall(r"the (controller|other policy): its cost", said)) == 2
    assert "crane_step(" in Path("crane.h").read_text()
    assert "<img" in Path("crane.html").read_text() and list(Path("nominal/videos").glob("*.gif"))


@pytest.mark.slow
@pytest.mark.xla
@pytest.mark.parametrize("model", ["transfer function", "FMU"])
def test_the_loop_goes_from_its_model_to_a_controller_that_beats_pi_and_to_a_header(model, tmp_path):
    page = (ROOT / "docs/loop.md").read_text()
    script, fmu_line = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    if model == "FMU":
        heater_fmu.build(tmp_path)
        script += fmu_line
    Path("heater.py").write_text(script)
    for line in "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).splitlines():
        _, *words = shlex.split(line)
        is_scoring = words[0] in ("evaluate", "report")
        if model == "FMU" and is_scoring:  # its resets are dear, and the other model covers these
            continue
        more = ["--episodes=2"] if is_scoring else ["REPRODUCIBLE=True", "EVAL_EVERY=10000"] * (words[0] == "train")
        result = cli(*words, *more)
        assert result.returncode == 0, result.stderr
    scores = json.loads(cli("evaluate", "heater", "--against", "pi", "--episodes=20", "--json").stdout)
    assert scores["difference"]["mean"] > 0
    assert scores["action_change"] < 2.5 * scores["against"]["action_change"], "the report would turn amber"
    assert model == "FMU" or "<img" in Path("heater.html").read_text()
    Path("main.c").write_text(re.findall(r"```c\n(.*?)```", page, re.DOTALL)[0])
    subprocess.run(["cc", "-c", "main.c"], check=True)


@pytest.mark.slow
def test_the_optuna_example_runs_as_it_is_written(capsys):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    Path("search.py").write_text(next(example for example in examples if "import optuna" in example))
    study = runpy.run_path(str(Path("search.py").resolve()), run_name="__main__")["study"]
    assert str(study.best_params) in capsys.readouterr().out and len(study.trials) == 3
    assert all(
        trial.state.name in ("COMPLETE", "PRUNED") and 2000 in trial.intermediate_values for trial in study.trials
    )


@pytest.mark.slow
def test_every_example_of_an_own_part_trains():
    first, *others = blocks("own-parts.md", "python")
    definitions = "\n".join([first.partition("if __name__")[0], *others])
    together = "ACTOR_LOSSES=[effort], EXPLORATION=EpsilonUniform, CALLBACKS=[Heavier], ACTOR_NETWORK=with_a_skip"
    settings = (
        f'ENV="Pendulum-v1", ALGO=TwinQuantile, CRITIC=HuberCritic, {together}, MAX_ENV_STEPS=600, LAUNCHER="inline"'
    )
    Path("parts_of_mine.py").write_text(f"{definitions}\nresult = d4pg.train({settings}, NUM_EPS_EVAL=1)")
    result = runpy.run_path(str(Path("parts_of_mine.py").resolve()))["result"]
    assert (result.run_dir.name, result.updates) == ("TwinQuantile_1", 150)
    assert scalars(result.run_dir / "train", "loss/effort") and scalars(result.run_dir / "train", "curriculum/level")


@pytest.mark.slow
def test_the_notebook_trains_with_a_curriculum_and_a_loss_and_draws_the_critic():
    """As in a kernel, its classes live in a main module that has no file."""
    cells = json.loads((ROOT / "utils/examples/research.ipynb").read_text())["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    subprocess.run([sys.executable, "-c", code.replace("12_000", "1200")], check=True, env=ENVIRONMENT)
    run = Path("data/Pendulum-v1/D4PG_1")
    gravities = [value for _, value in scalars(run / "train", "curriculum/gravity")]
    assert (gravities[0], gravities[-1]) == (4, 10) and scalars(run / "train", "loss/steady_in_space")
    assert (run / "critic.png").stat().st_size > 10_000


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", own.lower()).replace(" ", "-") for own in headings], anchor
