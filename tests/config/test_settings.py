import codecs
import enum
import functools
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, TESTS, python
from simulators import Tracking

from d4pg import Refusal
from d4pg.cli import main
from d4pg.commands.init import params_template
from d4pg.config.params_file import parse_assignments, read_params
from d4pg.config.settings import PlaySettings, Settings
from d4pg.config.values import check_values
from d4pg.envs.naming import can_be_found
from d4pg.files import from_json
from d4pg.training.plan import as_json, make_plan
from utils.write_settings import settings_page

CLEAN = 'class train_params:\n    ENV = "Pendulum-v1"\n    MAX_ENV_STEPS = 1000000\n    TAU = 0.02\n'
MESSY = """# Réglages
import numpy as np
class train_params:
\timport math
\tfrom beside import RATE as rate
\thelper = 3
\tENV = " pendulum-V1 "
\tMAX_ENV_STEPS = 1e6
\tTAU = np.float32(rate)
""".replace("\n", "\r\n")


def settings_of(file):
    plan = make_plan(read_params(str(file))[0])
    return plan.env_name, {**vars(plan.settings), "ENV": None}


@pytest.mark.parametrize("raw", [codecs.BOM_UTF8 + MESSY.encode(), f"# coding: cp1252\r\n{MESSY}".encode("cp1252")])
def test_a_file_as_people_save_it_gives_the_clean_files_settings(raw):
    folder = Path("my café runs")
    folder.mkdir()
    (folder / "beside.py").write_text("RATE = 0.02")
    (folder / "params.py").write_bytes(raw)
    Path("clean.py").write_text(CLEAN)
    assert settings_of(folder / "params.py") == settings_of("clean.py")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("BATCH_SIZ = 3", "BATCH_SIZ is not a setting. Did you mean BATCH_SIZE"),
        ("batch_size = 3", "Write it as BATCH_SIZE"),
        ("DISCOUNT_RATE = 0,99", "DISCOUNT_RATE must be a number.*tuple"),
        ("DISCOUNT_RATE = 1.5", "DISCOUNT_RATE must be at least 0 and at most 1"),
        ("BATCH_SIZE = 2.5", "BATCH_SIZE must be a whole number"),
        ("BATCH_SIZE = True", "BATCH_SIZE must be a whole number"),
        ("TAU = float('nan')", "TAU must be a number"),
        ("ALGO = 'SAC'", "ALGO must be one of"),
        ("PRESET = 'quick'", "PRESET must be one of paper, classic"),
        ("V_MIN, V_MAX = 1, 0", "V_MIN .* must be below V_MAX"),
        ("REPLAY_MEM_SIZE = 10", "REPLAY_MEM_SIZE .* at least BATCH_SIZE"),
        ("RECURRENT = True", "RECURRENT is not supported with D4PG"),
        ("ACTOR_NETWORK = [64, 0]", "ACTOR_NETWORK may have up to 64 widths"),
        ("CONTROLLER = 'pid'", "CONTROLLER must be a callable"),
        ("RESIDUAL = 0.2", "Give CONTROLLER too"),
        ("ALGO, CONTROLLER = 'PPO', abs", "CONTROLLER is not supported with PPO"),
        ("MAX_ACTION_CHANGE = [1, -1]", "MAX_ACTION_CHANGE must be above 0"),
        ("NUM_AGENTS, ALGO = 1024, 'A3C'", r"NUM_AGENTS=1024 needs [\d.]+ GB"),
        ("TAU = = 1", r"params.py, line 5"),
        ("TAU = undefined", r"params.py, line 5: NameError"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(line, words, capsys):
    Path("params.py").write_text(f"{CLEAN}    {line}\n")
    assert main(["train"]) == 2
    assert re.search(words, capsys.readouterr().err)
    assert not Path("data").exists()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("'ENV=Pendulum-v1', 'REPLAY_MEM_SIZE=1e12'", r"needs [\d,.]+ GB, and this machine has [\d,.]+ GB"),
        ("'ENV=simulators:Mixed', 'ALGO=a3c'", "A3C does not take mixed actions.*D4PG, DDPG, TD3, PPO"),
        ("'ENV=Pendulum-v1', 'BATCH_SIZE=65536', 'NUM_ATOMS=2001', 'DENSE1_SIZE=8192'", "GB for the batches"),
        ("'ENV=Pendulum-v1', 'HINDSIGHT=True'", "HINDSIGHT cannot be used: the simulator has no compute_reward"),
        ("'ENV=Pendulum-v1', 'ALGO=acer'", "ACER does not take continuous actions.*D4PG, DDPG, TD3, PPO, A3C"),
    ],
)
def test_what_depends_on_the_environment_is_refused_before_tensorflow_loads(settings, words):
    result = python(
        "import sys\nfrom d4pg.cli import main\n"
        f"if __name__ == '__main__': print(main(['train', {settings}]), 'tensorflow' in sys.modules)"
    )
    assert result.stdout == "2 False\n" and re.search(words, result.stderr) and "Traceback" not in result.stderr
    assert not Path("data").exists()


def test_a_file_that_python_cannot_read_is_refused_with_the_remedy():
    Path("params.py").write_bytes(MESSY.encode("utf-16"))
    with pytest.raises(Refusal, match="save the file as UTF-8"):
        read_params(None)


@pytest.mark.parametrize(
    ("given", "discount"),
    [
        ({}, 0.99),
        ({"DISCOUNT_RATE": None}, 0.99),
        ({"V_MIN": -5, "DISCOUNT_RATE": 0.9}, 0.9),
        ({"ALGO": "A3C", "DISCOUNT_RATE": None}, 0.995),
    ],
)
def test_the_discount_is_the_algorithms_unless_it_is_given(given, discount):
    assert discount == make_plan({"ENV": "Pendulum-v1", **given}).settings.DISCOUNT_RATE


def test_ppos_defaults_do_not_depend_on_the_cores(monkeypatch):
    found = []
    for cores in (1, 64):
        monkeypatch.setattr("d4pg.training.resolve.available_cores", lambda cores=cores: cores)
        found.append(make_plan({"ENV": "Pendulum-v1", "ALGO": "PPO"}).settings)
    assert found[0] == found[1]


def test_values_on_the_command_line_are_literals_or_text():
    typed = ["A=1e3", "B=x=y", "C={'g': (1, 2)}", "D=__import__('os').mkdir('made')", "E=Pendulum-v1"]
    assert list(parse_assignments(typed).values()) == [1000, "x=y", {"g": (1, 2)}, typed[3][2:], "Pendulum-v1"]
    assert parse_assignments(["RUN_DIR=2026_12_25", "LOG_DIR=None"]) == {"RUN_DIR": "2026_12_25", "LOG_DIR": None}
    with pytest.raises(Refusal, match="NAME=VALUE"):
        parse_assignments(["TAU"])


def test_a_given_value_beats_the_preset_which_beats_the_default():
    settings = make_plan({"ENV": "Pendulum-v1", "PRESET": "Classic", "BATCH_SIZE": 64, "ALGO": "d4pg"}).settings
    assert (settings.BATCH_SIZE, settings.DENSE1_SIZE, settings.DISCOUNT_RATE) == (64, 400, 0.99)


def test_a_partials_keywords_are_recorded_as_the_environments():
    plan = make_plan({"ENV": functools.partial(Tracking, gain=2), "ENV_KWARGS": {"length": 3}})
    assert (Tracking, {"gain": 2, "length": 3}) == (plan.settings.ENV, plan.settings.ENV_KWARGS)
    assert not can_be_found(make_plan({"ENV": functools.partial(Tracking, 2)}).env_name)


def test_a_subclass_of_a_plain_type_is_stored_as_its_value_or_not_at_all():
    column = enum.Enum("Column", {"SUCCESS": "success_rate"}, type=str).SUCCESS
    plan = make_plan({"ENV": Tracking, "BEST_BY": column, "ENV_KWARGS": {"gain": np.eye(2).view(np.matrix)}})
    stored = as_json(plan.settings, plan.env_name)
    assert stored["BEST_BY"] == "success_rate"
    with pytest.raises(Refusal, match="held a matrix"):
        from_json(stored["ENV_KWARGS"])


def test_budgets():
    def budget(**given):
        return make_plan({"ENV": "Pendulum-v1", **given}).settings.MAX_ENV_STEPS

    assert budget() == budget(TARGET_RETURN=0) < budget(ENV="simulators:Tracking") == 1_000_000
    assert budget(MAX_SECONDS=5) is None


def test_settings_without_effect_get_a_notice(capsys):
    make_plan({"ENV": "Pendulum-v1", "ALGO": "PPO", "NUM_ATOMS": 11})
    assert "With PPO, setting NUM_ATOMS has no effect" in capsys.readouterr().err


def test_the_shipped_params_and_the_settings_page_agree_with_the_code():
    advice = "run `python -m utils.write_settings`"
    assert (ROOT / "params.py").read_text() == params_template(), advice
    assert (ROOT / "docs" / "settings.md").read_text() == settings_page(), advice
    assert read_params(str(ROOT / "params.py")) == ({"ENV": "Pendulum-v1"}, {})


def test_every_commented_line_can_be_uncommented():
    Path("params.py").write_text(re.sub(r"# ([A-Z_0-9]+ = )", r"\1", params_template()))
    train, play = read_params(None)
    assert Settings(**check_values(Settings, train)) == Settings(ENV="Pendulum-v1")
    assert PlaySettings(**check_values(PlaySettings, play)) == PlaySettings()


def test_init_never_overwrites():
    assert main(["init"]) == 0
    Path("params.py").write_text("mine")
    assert main(["init"]) == 2 and Path("params.py").read_text() == "mine"


def test_the_names_of_older_scripts(capsys):
    settings = make_plan(read_params(str(TESTS / "fixtures" / "older_params.py"))[0]).settings
    assert (settings.V_MIN, settings.UPDATE_AGENT_EP) == (-20, 10)
    assert "not needed, and are ignored: ACTION_BOUND_HIGH" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["ENV = 'Pendulum-v1'", "class TrainParams:\n    ENV = 'Pendulum-v1'"])
def test_both_classes_may_be_missing_unless_the_settings_stand_elsewhere(text):
    Path("empty.py").write_text("")
    Path("misplaced.py").write_text(text)
    assert read_params("empty.py") == ({}, {})
    with pytest.raises(Refusal, match="has no class train_params"):
        read_params("misplaced.py")


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("SEED", "RANDOM_SEED"),
        ("gamma", "DISCOUNT_RATE"),
        ("total_timesteps", "MAX_ENV_STEPS"),
        ("LR", "ACTOR_LEARNING_RATE or CRITIC_LEARNING_RATE"),
        ("TIMEOUT", "AGENT_TIMEOUT"),
        ("RANDOMIZE", "RANDOMISE"),
        ("env", "ENV"),
    ],
)
def test_a_common_name_leads_to_ours(name, meant):
    with pytest.raises(Refusal, match=rf"Did you mean {meant}\?"):
        check_values(Settings, {name: 0})


@pytest.mark.parametrize(
    ("given", "episodes"),
    [
        ({"ENV": "Pendulum-v1", "NUM_AGENTS": 4}, 10),
        ({"ENV": "Pendulum-v1", "ENVS_PER_AGENT": 2}, 2),
        ({"ENV": "Pendulum-v1", "CONTROLLER": "simulators:pid"}, 1),
        ({"ENV": Tracking}, 1),
    ],
)
def test_the_evaluator_plays_episodes_side_by_side_wherever_that_is_safe(given, episodes):
    assert make_plan(given).episodes_at_once == episodes
