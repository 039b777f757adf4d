import gymnasium
import pytest
import simulators
from helpers import ROOT

from d4pg.cli import main
from d4pg.commands.check import check
from d4pg.runtime.contract import InlineLauncher


@pytest.fixture
def briefly(monkeypatch):
    """A shorter trial, in this process. The test of the worked example has real workers and the whole trial."""
    monkeypatch.setattr("d4pg.runtime.supervisor.ProcessLauncher", InlineLauncher)
    monkeypatch.setattr("d4pg.commands.check._TRIAL_STEPS", 500)


@pytest.mark.slow
def test_check_describes_the_worked_example(capsys):
    assert main(["check", f"ENV={ROOT / 'utils' / 'env_wrapper.py'}:Crane"]) == 0
    said = capsys.readouterr().out
    for words in ("from -3000 to 3000", "steps per second", "different seeds give different", "560x200 at 10"):
        assert words in said
    assert "Advice" not in said


def test_check_calls_no_live_action_idle(capsys, briefly):
    assert main(["check", "ENV=scored:Dispatch"]) == 0 and "no effect" not in capsys.readouterr().out


def test_check_says_how_to_mend_what_it_finds(capsys, briefly):
    assert main(["check", "ENV=simulators:Scripted"]) == 0
    said = capsys.readouterr().out
    for words in ("reward never changed", "observation never changed", "MAX_EP_LENGTH", "starting state", "rgb_array"):
        assert words in said
    assert main(["check", "ENV=simulators:faulty", "ENV_KWARGS={'faults': [(0, 'step', 5, 'reward')]}"]) == 2
    assert main(["check", "ENV=simulators:faulty", "ENV_KWARGS={'faults': [(0, 'step', 5, 'raise')], 'once': 0}"]) == 1
    assert main(["check", "ENV=Pendulum-v1", "ALGO=ACER"]) == 2
    said = capsys.readouterr().err
    assert "the reward is inf" in said and "the gearbox broke" in said and "one of D4PG, DDPG, TD3, PPO" in said


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ("Mixed", "action_2, action_4 had no effect"),
        ("Delayed", "return it as truncated"),
        ("Tripping", "ending early can pay"),
    ],
)
def test_check_finds_faults_of_design(env, words, capsys, briefly):
    assert main(["check", f"ENV=simulators:{env}"]) == 0
    assert words in capsys.readouterr().out


def test_check_advises_on_observations_outside_their_space(capsys, briefly):
    check({"ENV": lambda: simulators.Scripted(gymnasium.spaces.Box(300, 320))})
    assert "Advice: observation[0] lies outside observation_space" in capsys.readouterr().out
