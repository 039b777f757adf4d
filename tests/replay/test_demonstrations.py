import re
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from helpers import Rig, quick, rows

import d4pg
from d4pg.cli import main
from d4pg.policy.preprocessing import Preprocessing
from d4pg.policy.spaces import Box, Composite, Discrete
from d4pg.policy.task import Task
from d4pg.replay.logs import cells, log
from d4pg.replay.logs.demonstrations import read_demonstrations

HEADER = "episode,step,observation_0,action_0,reward,terminated\n"
ROWS = "1,0,1350.5,0.25,-0.25,0\n1,1,-0.5,-1,-200,1\n2,0,0.125,0,-0.125,0\n2,1,0.75,1,-0.25,0\n"
CLEAN = HEADER + ROWS
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
NUMBER = Box((1,), "float32")


def task_of(observations=NUMBER, step_seconds=None, **preprocessing):
    actions = Box((1,), "float32", (-1.0,), (1.0,))
    return Task(observations, actions, Preprocessing(**preprocessing), step_seconds=step_seconds)


def read(name, task=None):
    return read_demonstrations(SimpleNamespace(DEMONSTRATIONS=(name,), REWARD_CLIP=None), task or task_of())


def read_text(text, task=None):
    Path("log.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read("log.csv", task)


def with_notes(*notes):
    return "\n".join(f"{line},{note}" for line, note in zip(CLEAN.split(), ("note", *notes), strict=True))


def timed(times):
    return "time;episode;observation_0;action_0;reward\n" + "".join(f"{t};0;{i};0;-1\n" for i, t in enumerate(times))


FORMS = {
    "clean": CLEAN,
    "a BOM, CRLF and empty rows": "\ufeff" + CLEAN.replace("\n", "\r\n") + "\r\n,,,,,\r\n",
    "capitals and spaces": CLEAN.upper().replace(",", ", ").replace("0.125", "1.25E-01"),
    "flags as words": CLEAN.replace(",0\n", ",FALSE\n").replace(",1\n", ",TRUE\n"),
    "quoted and reordered": "\n".join(",".join(f'"{c}"' for c in line.split(",")[::-1]) for line in CLEAN.split()),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": EUROPEAN,
    "thousands with points": EUROPEAN.replace("1350", "1.350"),
    "thousands with commas": CLEAN.replace("1350.5", '"1,350.5"'),
    "a sep= line": "sep=;\n" + EUROPEAN,
    "Unicode text from Excel": CLEAN.replace(",", "\t").encode("utf-16"),
    "titles and units": f"Kessel Süd,,\nepisode,3\n\n{HEADER},,°C,1,€,\n{ROWS}".encode("cp1252"),
    "units in the header": CLEAN.replace("observation_0", "Observation 0 [K]"),
    "two files joined": CLEAN.replace("2,0,", HEADER + "2,0,"),
    "comments and a footer": "# " + CLEAN.replace("2,0,", "# restarted\n2,0,") + "End of report,,,,,\n",
    "a time for each signal": "time,time," + HEADER + "".join(f"{t},{t},{row}\n" for t, row in enumerate(ROWS.split())),
    "a total": CLEAN + "Total,2,1350.875,0.25,-200.625,1\n",
    "trailing delimiters": HEADER + ROWS.replace("\n", ",\n"),
    "notes": with_notes('"a, b"', '"two\nlines"', '2" pipe', ""),
    "thousands in a French code page": EUROPEAN.replace("1350", "1\u00a0350").encode("cp1252"),
    "names and dates in a code page": "\n".join(
        f"{stamp},{line}"
        for stamp, line in zip(("date", "1 Mar 2026", *["1 Mär 2026"] * 3), CLEAN.split(), strict=True)
    )
    .replace("2026,2,", "2026,Süd,")
    .encode("cp1252"),
    "numpy.savetxt": f"# {HEADER}" + re.sub(r"[-.0-9]+", lambda number: f"{float(number[0]):.18e}", ROWS),
    "aligned with spaces": "\n".join("".join(f"{c:>15}" for c in line.split(",")) for line in CLEAN.split()),
    "spaces, with units": CLEAN.replace(",", " ").replace("observation_0", "observation_0 [deg C]"),
    "spaces, with a quoted title": with_notes(1, 2, 3, 4).replace(",", " ").replace("note", '"valve position"'),
    "numpy.savetxt with spaces": "# " + CLEAN.replace(",", " "),
    "the index of a data frame": "\n".join(f"{i or ''},{line}" for i, line in enumerate(CLEAN.split())),
    "a typeset minus": CLEAN.replace("-", "\u2212"),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("cells_at_a_time", [1, 1000])
def test_a_log_as_people_save_it_gives_the_clean_steps(form, cells_at_a_time, monkeypatch):
    monkeypatch.setattr(cells, "_CELLS_AT_A_TIME", cells_at_a_time)
    steps = read_text(FORMS[form])
    assert steps.valid[:, 0].tolist() == [True, True, True, False], "a last row that goes on has no successor"
    assert steps.terminated[:, 0].tolist() == [False, True, False, False]
    assert steps.observations["vector"].ravel().tolist() == [1350.5, -0.5, 0.125, 0.75]
    assert steps.next_observations["vector"][[0, 2], 0, 0].tolist() == [-0.5, 0.75]
    assert steps.actions.ravel().tolist() == [0.25, -1, 0, 1]
    assert steps.rewards[:3, 0].tolist() == [-0.25, -200, -0.125]


@pytest.mark.parametrize("name", ["run[1]*.csv", "log.csv.gz", "it's; a log.csv"])
def test_a_path_is_only_a_path(name):
    Path("run1.csv").write_text("another file")
    Path(name).write_text(CLEAN)
    assert read(name).valid.sum() == 3


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (CLEAN.replace("0.75", "nan"), "row 5, column observation_0: nan is missing or not finite"),
        (CLEAN.replace("0.75", ""), "row 5, column observation_0: nan is missing"),
        (CLEAN.replace("0.75", '"0,75"'), "row 5, column observation_0: '0,75' is not a number"),
        ("Title\n" + EUROPEAN.replace("0,75", "Bad"), "row 6, column observation_0: 'Bad' is not a number"),
        ("episode;observation_0;action_0;reward\n0;1.250;0;1\n0;7;0;1", "row 2.*decimal mark or a thousands"),
        (CLEAN.replace("0.75,1", "0.75,1.5"), "row 5, column action_0: 1.5 is outside"),
        (CLEAN.replace("2,1,", "2,2,"), "row 5, column step: '2' does not follow"),
        (CLEAN.replace("2,0,", "2,2,"), "row 5, column step: '1' comes after a later step"),
        (CLEAN.replace("2,1,", "1,2,"), "row 5, column episode: '1' comes again"),
        (CLEAN.replace("-0.25,0\n1", "-0.25,1\n1"), "row 2, column terminated"),
        (CLEAN.replace("terminated", "done"), "row 3, column done.*true end or a time limit"),
        (CLEAN.replace("0.75,", ""), "row 5: it has fewer cells"),
        (with_notes(20, 20, 20, 0).replace("0.75,", ""), "row 5: it has fewer cells"),
        ("valve pos episode observation_0 action_0 reward T\n1 0 0 0 0 9\n1 0 1 0 0 9", "row 2: it has fewer cells"),
        (CLEAN.replace("0.75", "0,75"), "row 5: it has more cells"),
        (CLEAN.replace("-0.5,-1,-200", ",,"), "row 3 has no values"),
        (CLEAN.replace("terminated", "observation_1"), "row 1, column observation_1: this simulator has 1"),
        (CLEAN.replace("action_0", "force"), "column action_0 is missing"),
        (with_notes("", '"check the valve', "", ""), "line 3: a quote"),
        (with_notes('"check', "", 'pipe of 2"', ""), "row 2: a quote"),
        (timed([3, 2, 1]), "row 3, column time: '2' is earlier"),
        (timed(["0,5", "1,5", "1,0"]), "row 4, column time: '1,0' is earlier"),
        (timed([f"01.03.2026 10:0{minute}" for minute in (2, 1, 0)]), "row 3, column time.*is earlier"),
        (timed([f"10:0{minute}" for minute in (3, 2, 1, 0)]).replace("time", "Uhrzeit"), "row 3, column 1.*earlier"),
        (timed([0, 2, 1, 3]).replace("time", ""), "row 4, column 1: '1' is earlier"),
        ("date;" + timed([f"2026-03-01;{t}" for t in (3, 2, 1)]).replace("time", "time_s"), "row 3, column time_s"),
        (timed(["", "10:02", "10:01"]), "row 4, column time.*is earlier"),
        (timed(["9 sec", "8 sec", "7 sec"]), "row 3, column time.*is earlier"),
        (timed(["0 days 00:00:09", "0 days 00:00:08"]), "row 3, column time.*is earlier"),
        (timed([0, 1, 1, 2, 2]).replace("1;0;2", "1;0;1").replace("2;0;4", "2;0;3"), "row 4, column time.*is repeated"),
        (timed(["10:02", "10:01", "Bad", "09:59"]), "row 3, column time.*is earlier"),
        ("episode,observation_0,action_0,reward\n1,0,0,0\n1,1,0,0\n0,2,0,0\n0,3,0,0", "row 4.*may be newest first"),
        (CLEAN.replace("-1,-200", ",-200"), "row 3, column action_0: nan is missing"),
        (HEADER, "no rows under its header"),
        ("", "no row that names the columns"),
    ],
)
def test_a_fault_is_named_by_file_row_and_column(text, words):
    with pytest.raises(d4pg.Refusal, match=f"log.csv.*{words}"):
        read_text(text)


@pytest.mark.parametrize(
    "times",
    [
        ["01/02/2026 23:58", "01/02/2026 23:59", "02/02/2026 00:00", "02/02/2026 00:01"],
        ["23:58:00", "23:59:00", "00:00:00", "00:01:00"],
        ["2026-10-25 02:58", "2026-10-25 02:59", "2026-10-25 02:00", "2026-10-25 02:01"],
        ["2026-03-01 10:00", "2026-03-01 10:00", "2026-03-01 10:01", "2026-03-01 10:01"],
    ],
)
def test_midnight_a_clock_change_and_coarse_times_do_not_break_an_episode(times):
    assert read_text(timed(times)).valid.sum() == 3


def test_no_step_spans_a_gap_in_time_and_another_period_is_reported(capsys):
    steps = read_text(timed([f"10:0{minute}:00" for minute in (0, 1, 2, 5, 6)]), task_of(step_seconds=4.0))
    assert steps.valid[:, 0].tolist() == [True, True, False, True, False]
    said = capsys.readouterr().err
    assert "row 5" in said and "a row every 60 s, and a step takes 4 s" in said


def test_a_leading_measurement_is_not_taken_for_a_clock():
    assert read_text(timed([20.1, 20.3, 20.2, 20.2, 20.1, 20.4]).replace("time", "T")).valid.sum() == 5


def test_the_last_row_of_an_episode_needs_only_its_observation():
    steps = read_text(CLEAN.replace("0.75,1,-0.25,0", "0.75,,,"))
    assert steps.valid.sum() == 3 and steps.next_observations["vector"][2].item() == 0.75


def log_of(temperatures):
    return "episode,observation_0,action_0,reward\n" + "".join(f"0,{value},0.1,-1\n" for value in temperatures)


TEMPERATURES = 350 + np.sin(np.arange(300) / 10)


def test_a_shuffled_log_with_no_clock_is_reported(capsys):
    read_text(log_of(TEMPERATURES))
    assert "Warning" not in capsys.readouterr().err
    read_text(log_of(np.random.default_rng(0).permutation(TEMPERATURES)))
    assert "shuffled" in capsys.readouterr().err


@pytest.mark.parametrize(("code", "every"), [(-9999, 100), (-999.25, 10), (32767, 4)])
@pytest.mark.parametrize("space", [NUMBER, Box((1,), "float32", (0.0,), (500.0,))])
def test_no_step_is_made_from_a_code_for_a_missing_reading(code, every, space, capsys):
    steps = read_text(log_of(np.where(np.arange(300) % every == 2, code, TEMPERATURES)), task_of(space))
    assert f"row 4, column observation_0: {code} is a code" in capsys.readouterr().err
    assert steps.valid.sum() == 299 - 2 * 300 // every
    changes = steps.next_observations["vector"] - steps.observations["vector"]
    assert np.abs(changes[steps.valid]).max() < 0.101


def test_true_values_stand_and_an_outlier_is_reported(capsys):
    assert read_text(log_of(range(900, 1000))).valid.sum() == 99
    assert read_text(log_of([1, 9999, 2]), task_of(Box((1,), "float32", (0.0,), (9999.0,)))).valid.sum() == 2
    assert "Warning" not in capsys.readouterr().err
    assert read_text(log_of([*TEMPERATURES, 1e6, 350])).observations["vector"].max() == 1e6
    assert "row 302, column observation_0: 1e+06 is far outside" in capsys.readouterr().err


def test_an_observation_that_the_simulator_cannot_give_is_refused():
    celsius = task_of(Box((1,), "float32", (0.0,), (100.0,)))
    assert read_text(log_of([99, 100.5, -0.3]), celsius).valid.sum() == 2, "noise may take a reading past its bound"
    with pytest.raises(d4pg.Refusal, match=r"row 2, column observation_0: 350 is outside .* 0 to 100"):
        read_text(log_of(TEMPERATURES), celsius)


def test_frames_are_stacked_within_an_episode():
    stacks = read_text(CLEAN, task_of(frame_stack=2)).observations["vector"][:, 0].tolist()
    assert stacks == [[1350.5, 1350.5], [1350.5, -0.5], [0.125, 0.125], [0.125, 0.75]]


def test_critic_only_does_not_move_a_column():
    task = task_of(Composite("Dict", (("hidden", NUMBER), ("shown", NUMBER))), critic_only=("hidden",))
    first = read_text("episode,observation_0,observation_1,action_0,reward\n0,1,2,0,0\n0,3,4,0,0", task).observations[0]
    assert (first["privileged"].item(), first["vector"].item()) == (1, 2)


def test_a_step_is_charged_for_the_observed_limit_that_it_broke():
    steps = read_text(log_of([290, 299, 304]), task_of(limits=((0, (None, 300)), ("wall", (0, 1)))))
    assert steps.excess[:2, 0].tolist() == [[-1, -np.inf], [4, -np.inf]]
    named = task_of(Composite("Dict", (("level", NUMBER),)), limits=(("level", (295, None)),))
    assert read_text(log_of([299, 290]), named).excess[0].item() == 5


def test_a_discrete_observation_must_be_one_hot():
    with pytest.raises(d4pg.Refusal, match="observation_1: 2 is part of a discrete"):
        read_text("episode,observation_0,observation_1,action_0,reward\n0,0,2,0,0", task_of(Discrete((2,), (0,))))


def test_moves_past_the_rate_limit_are_left_out_and_never_altered(capsys):
    text = "episode,observation_0,action_0,reward\n" + "".join(f"0,0,{u},0\n" for u in (0.5, 0.6, -0.4, -0.35, 0))
    steps = read_text(text, task_of(max_action_change=(0.1,)))
    assert steps.valid[:, 0].tolist() == [True, True, False, True, False]
    assert steps.actions[steps.valid].ravel() == pytest.approx([0, 1, 0.5], abs=1e-4)
    assert "1 of the 4 steps" in capsys.readouterr().err
    with pytest.raises(d4pg.Refusal, match="Raise MAX_ACTION_CHANGE"):
        read_text(text, task_of(max_action_change=(0.01,)))


@pytest.mark.parametrize(("limit", "value"), [("MOST_ROWS", 3), ("address_space", lambda: 100)])
def test_too_many_rows_are_refused(limit, value, monkeypatch):
    monkeypatch.setattr(log, limit, value)
    with pytest.raises(d4pg.Refusal, match="over 3 rows"):
        read_text(CLEAN)


@pytest.mark.slow
@pytest.mark.parametrize("env", ["simulators:Disguised", "simulators:Mixed"])
def test_what_play_records_is_a_log(env):
    rig = Rig(**quick(ENV=env))
    rig.save()
    for _ in range(2):
        assert main(["play", "ACTOR_MODEL_DIR=policy.npz", "RECORD_CSV=True", "NUM_EPS_PLAY=2"]) == 0
    steps = read("videos", rig.task)
    assert steps.first.sum() == 4 and steps.valid.sum() == 36
    assert steps.rewards[:20, 0] == pytest.approx([float(row["reward"]) for row in rows("videos/policy.csv")])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_dataset(monkeypatch):
    import minari
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("minari").resolve()))
    seen, acted = np.float32([[0.5], [-0.5], [0.25]]), np.float32([[0.25], [-1]])
    flags = {"terminations": [False, False], "truncations": [False, True]}
    episodes = [EpisodeBuffer(0, observations=seen, actions=acted, rewards=[-1.0, -2.0], infos={}, **flags)]
    space = gymnasium.spaces.Box(-1, 1)
    minari.create_dataset_from_buffers("mine/logs-v0", episodes, observation_space=space, action_space=space)
    steps = read("mine/logs-v0")
    assert steps.next_observations["vector"][steps.valid].ravel().tolist() == [-0.5, 0.25]
    assert steps.rewards[steps.valid].tolist() == [-1, -2] and not steps.terminated.any()
    with pytest.raises(d4pg.Refusal, match="Give a dataset of it"):
        read("mine/logs-v0", task_of(Box((3,), "float32")))
    with pytest.raises(d4pg.Refusal, match="ACTION_REPEAT=4"):
        read("mine/logs-v0", task_of(action_repeat=4))
    with pytest.raises(d4pg.Refusal, match=r"(?s)no local dataset.*minari\[hf\]"):
        read("mine/other-v0")


def test_an_episode_may_have_the_name_of_a_summary_and_notes_may_be_left_off():
    assert read_text(CLEAN.replace("\n2,", "\naverage,")).valid.sum() == 3
    assert read_text(CLEAN.replace("terminated", "terminated,note").replace("-200,1", "-200,1,trip")).valid.sum() == 3


@pytest.mark.parametrize("title", ["Time [s]", "time_s", "seconds"])
@pytest.mark.parametrize("counted", [False, True])
def test_period_and_gaps_are_checked_in_plain_seconds_and_beside_a_step_column(title, counted, capsys):
    times = [f"{step};{time}" for step, time in enumerate((0, 10, 20, 30, 900, 910))]
    text = timed(times).replace("time", f"{'step' if counted else 'row'};{title}")
    assert read_text(text, task_of(step_seconds=1.0)).first[:, 0].nonzero()[0].tolist() == [0, 4]
    assert "a row every 10 s, and a step takes 1 s" in capsys.readouterr().err


def test_a_time_column_that_cannot_be_read_is_named(capsys):
    assert read_text(timed(["dawn", "dusk"])).valid.sum() == 1
    assert "column time: 'dawn' is no time" in capsys.readouterr().err


def test_a_rounded_clock_does_not_overrule_the_step_column(capsys):
    text = timed([f"{step};{round(1.3 * step)}" for step in range(200)]).replace("time", "step;seconds")
    assert read_text(text, task_of(step_seconds=1.3)).valid.sum() == 199 and "Resample" not in capsys.readouterr().err
