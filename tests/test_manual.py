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
from PIL import Image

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
def test_the_smallest_simulator_is_checked_trained_and_filmed():
    Path("plant.py").write_text(blocks("simulators.md", "python")[0])
    for line in blocks("simulators.md", "sh")[0].splitlines():
        result = cli(*shlex.split(line)[1:])
        assert result.returncode == 0, result.stderr
    (video,) = Path("data").glob("*/*/videos/*.gif")
    assert Image.open(video).size[0] == 10 * Image.open(video).size[1]


def commands_of_the_loop():
    return [shlex.split(line)[1:] for line in "".join(blocks("loop.md", "sh")).splitlines()]


@pytest.mark.slow
def test_the_loop_trains_and_exports_from_an_fmu(tmp_path):
    heater_fmu.build(tmp_path)
    Path("heater.py").write_text("".join(blocks("loop.md", "python")))
    train, *_, export = commands_of_the_loop()
    for words in ([*train, "NUM_EPS_EVAL=1"], export):
        result = cli(*words)
        assert result.returncode == 0, result.stderr
    assert "heater_take_over(" in Path("heater.h").read_text()


@pytest.mark.slow
@pytest.mark.xla
def test_the_loop_goes_from_its_model_to_a_stable_controller_that_beats_pi_and_to_a_header():
    page = (ROOT / "docs/loop.md").read_text()
    Path("heater.py").write_text(blocks("loop.md", "python")[0])
    train, evaluate, _, export = commands_of_the_loop()  # the crane's test makes a report
    train = [word.replace("STEPS=600", "STEPS=50000") for word in train]
    for words in ([*train, "REPRODUCIBLE=True", "EVAL_EVERY=25000"], export):
        result = cli(*words)
        assert result.returncode == 0, result.stderr
    assert evaluate[-2] == "--vary"
    scores = json.loads(cli(*evaluate[:-2], "--episodes=20", "--json").stdout)
    assert scores["difference"]["mean"] > 0 and scores["stable"]
    assert scores["action_change"] < 2.5 * scores["against"]["action_change"], "the report would turn amber"
    Path("main.c").write_text(re.findall(r"```c\n(.*?)```", page, re.DOTALL)[0])
    subprocess.run(["cc", "-c", "main.c"], check=True)


@pytest.mark.slow
def test_the_optuna_example_runs(capsys):
    example = next(example for example in blocks("python.md", "python") if "import optuna" in example)
    Path("search.py").write_text(example.replace("EVAL_EVERY=2000", 'EVAL_EVERY=300, LAUNCHER="inline"'))
    study = runpy.run_path(str(Path("search.py").resolve()), run_name="__main__")["study"]
    assert str(study.best_params) in capsys.readouterr().out and len(study.trials) == 3
    assert all(
        trial.state.name in ("COMPLETE", "PRUNED") and 300 in trial.intermediate_values for trial in study.trials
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
