import re
from datetime import datetime, timedelta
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
from d4pg.replay import csv_file, demonstrations
from d4pg.replay.demonstrations import read_demonstrations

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
    monkeypatch.setattr(csv_file, "_CELLS_AT_A_TIME", cells_at_a_time)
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
        (CLEAN.replace("0.75", '"0,75"'), "row 5, column observation_0: '0,75' is not a number"),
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
        (CLEAN.replace("terminated", "observation_1"), "row 1, column observation_1: this simulator has 1"),
        (CLEAN.replace("action_0", "force"), "column action_0 is missing"),
        (with_notes("", '"check the valve', "", ""), "row 3: a quote"),
        (with_notes('"check', "", 'pipe of 2"', ""), "row 2: a quote"),
        (timed([3, 2, 1]), "row 3, column time: '2' is earlier"),
        (timed(["0,5", "1,5", "1,0"]), "row 4, column time: '1,0' is earlier"),
        (timed([f"01.03.2026 10:0{minute}" for minute in (2, 1, 0)]), "row 3, column time.*is earlier"),
        (timed([f"10:0{minute}" for minute in (3, 2, 1, 0)]).replace("time", "Uhrzeit"), "row 3, column time.*earlier"),
        ("date;" + timed([f"2026-03-01;{t}" for t in (3, 2, 1)]).replace("time", "time_s"), "row 3, column time"),
        (timed(["", "10:02", "10:01"]), "row 4, column time.*is earlier"),
        (timed(["9 sec", "8 sec", "7 sec"]), "row 3, column time.*is earlier"),
        (timed(["0 days 00:00:09", "0 days 00:00:08"]), "row 3, column time.*is earlier"),
        (timed(["10:02", "10:01", "Bad", "09:59"]), "row 3, column time.*is earlier"),
        ("Title\n" + EUROPEAN.replace("0,75", "12 K"), "row 6, column observation_0: '12 K' is not a number"),
        (with_notes("", "pumps 1, 2, 3, 4, 5, 6, 7, 8", "", ""), "row 3: it has more cells than the header's 7"),
        (timed([0, 1, 5, 6, 30, 70, 71, 200]), "row 3, column time: '1' is not evenly spaced"),
        (timed(np.random.default_rng(0).permutation(50)), "column time"),
        ("episode,observation_0,action_0,reward\n1,5,0,\n1,6,0,", "row 2, column reward.*every row has one"),
        (HEADER, "no rows under its header"),
        ("", "no row that names the columns"),
    ],
)
def test_a_fault_is_named_by_file_row_and_column(text, words):
    with pytest.raises(d4pg.Refusal, match=f"log.csv.*{words}"):
        read_text(text)


def starts(text, period=None):
    return read_text(text, task_of(step_seconds=period)).first[:, 0].nonzero()[0].tolist()


def stamp(form):
    """Writes seconds as a time that begins shortly before midnight on 1 February."""
    return lambda seconds: f"{datetime(2026, 2, 1, 23, 58) + timedelta(seconds=float(seconds)):{form}}"


CLOCKS = {
    "Time": str,
    "time_s": lambda seconds: f"{seconds:.3f}".replace(".", ","),
    "Time [min]": lambda seconds: f"{seconds / 60:.4f}",
    "timestamp_ms": lambda seconds: 1_770_000_000_000 + round(1000 * seconds),
    "time (d)": lambda seconds: 46054 + seconds / 86400,
    "timestamp": stamp("%Y-%m-%dT%H:%M:%S.%fZ"),
    "Date": stamp("%d/%m/%Y %H:%M:%S"),
    "DateTime": stamp("%m/%d/%Y %I:%M:%S %p"),
    "Zeitstempel": stamp("%d.%m.%Y %H:%M:%S,%f"),
    "date_time": stamp("%d.%m.%Y %H:%M"),
    "Date;Time": stamp("%d.%m.%Y;%H:%M:%S"),
    "Uhrzeit": stamp("%H:%M:%S"),
    "time (UTC)": stamp("%I:%M:%S %p"),
    "time": lambda seconds: stamp("%M:%S.%f")(seconds)[:7],
    "TIME": stamp("%M:%S"),
    "elapsed time": lambda seconds: f"{seconds} sec",
    "Time stamp": stamp("%Y-%m-%d %H:%M"),
}


@pytest.mark.parametrize("title", CLOCKS)
def test_any_clock_shows_a_gap_and_another_period_and_nothing_else(title, capsys):
    def log_at(seconds):
        return timed(map(CLOCKS[title], seconds)).replace("time", title, 1)

    even = 4.0 * np.arange(100)
    assert starts(log_at(even), 4) == starts(log_at(even)) == [0]
    assert capsys.readouterr().err.count("\n") == 2, "nothing is said but how many steps were read"
    assert starts(log_at(even + 600 * (even >= 200)), 4) == [0, 50]
    said = capsys.readouterr().err
    assert "row 52, column time" in said and "Resample" not in said
    assert starts(log_at(even), 5) == [0]
    assert re.search(r"a row every (4|3\.\d+|4\.00\d+) s, and a step takes 5 s", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("times", "period", "expected"),
    [
        ([f"2026-01-12T{hour:02}:00:00Z" for hour in (0, 1, 2, 4, 5, 6, 6, 7, 8, 9, 10, 11)], 3600, [0, 3, 6]),
        ([f"2026-10-25 {time}" for time in ("02:58", "02:59", "02:00", "02:01")], 60, [0, 2]),
        ([f"2026-10-25 {time}" for time in ("02:58+02:00", "02:59+02:00", "02:00+01:00", "02:01+01:00")], 60, [0]),
        (["2026-03-01 23:59:00", "2026-03-02", "2026-03-02 00:01:00"], 60, [0]),
        ([0, 1, 2, 3, 5, 6, 7], 1, [0, 4]),
        ([0, 1, 2, 3, 5, 6, 7], None, [0, 4]),
        ([0, 10, 20, 22, 32, 42], 10, [0, 3]),
        ([0, 1, "#N/A", 3, 4], 1, [0]),
        ([0, 1, 2, 3, "Bad", 50, 51, 52], 1, [0, 4, 5]),
        ([round(1.3 * step) for step in range(50)], 1.3, [0]),
    ],
)
def test_a_wait_far_from_the_usual_one_ends_the_episode(times, period, expected):
    assert starts(timed(times), period) == expected


def test_a_step_column_does_not_hide_a_gap_or_another_period(capsys):
    times = [f"{step};{4 * step + 0.1 * np.sin(2.4 * step) + 7200 * (step >= 20):.3f}" for step in range(40)]
    assert starts(timed(times).replace("time", "step;time"), 1) == [0, 20]
    assert "a step takes 1 s" in capsys.readouterr().err


@pytest.mark.parametrize("cell", ["", "#DIV/0!", "#N/A", "Err:502", "NaN", "inf", "Bad", "I/O Timeout", "-", "1.#INF"])
@pytest.mark.parametrize("columns", [[2], [3], [4], [2, 3, 4]])
def test_a_row_with_a_missing_reading_is_left_out(cell, columns, capsys):
    assert_fourth_step_is_left_out(dict.fromkeys(columns, cell), capsys)


@pytest.mark.parametrize("cells", [{0: ""}, {0: "#REF!"}, {1: ""}, {1: "#DIV/0!"}, {5: "#DIV/0!"}, {3: "-9999"}])
def test_so_is_a_row_with_no_label_or_a_code_for_its_action(cells, capsys):
    assert_fourth_step_is_left_out(cells, capsys)


def assert_fourth_step_is_left_out(cells, capsys):
    table = [["a", str(step), f"{step}.5", "0.25", "-1", "0"] for step in range(7)]
    table[3] = [cells.get(column, cell) for column, cell in enumerate(table[3])]
    steps = read_text(HEADER + "\n".join(map(",".join, table)))
    assert steps.observations["vector"][steps.valid].ravel().tolist() == [0.5, 1.5, 4.5, 5.5]
    assert steps.next_observations["vector"][steps.valid].ravel().tolist() == [1.5, 2.5, 5.5, 6.5]
    assert re.search("Warning.*log.csv, row 5.*left out", capsys.readouterr().err)


def test_a_leading_measurement_is_not_taken_for_a_clock():
    assert read_text(timed([20.1, 20.3, 20.2, 20.2, 20.1, 20.4]).replace("time", "T")).valid.sum() == 5


def test_the_last_row_of_an_episode_needs_only_its_observation():
    steps = read_text(CLEAN.replace("0.75,1,-0.25,0", "0.75,,,"))
    assert steps.valid.sum() == 3 and steps.next_observations["vector"][2].item() == 0.75


def log_of(temperatures):
    return "episode,observation_0,action_0,reward\n" + "".join(f"0,{value},0.1,-1\n" for value in temperatures)


TEMPERATURES = 350 + np.sin(np.arange(300) / 10)


@pytest.mark.parametrize(("code", "every"), [(-9999, 100), (-999.25, 10), (32767, 4)])
@pytest.mark.parametrize("space", [NUMBER, Box((1,), "float32", (0.0,), (500.0,))])
def test_no_step_is_made_from_a_code_for_a_missing_reading(code, every, space, capsys):
    steps = read_text(log_of(np.where(np.arange(300) % every == 2, code, TEMPERATURES)), task_of(space))
    assert f"row 4, column observation_0: {code} is a missing" in capsys.readouterr().err
    assert steps.valid.sum() == 299 - 2 * 300 // every
    changes = steps.next_observations["vector"] - steps.observations["vector"]
    assert np.abs(changes[steps.valid]).max() < 0.101


def test_a_code_is_found_in_a_constant_column_and_beside_an_empty_cell():
    assert read_text(log_of([40, 40, -9999, 40, 40, "", 40, 40])).valid.sum() == 3
    assert read_text(log_of([1000, 1000, 999, 999])).valid.sum() == 3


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
    assert steps.extras["excess"][:2, 0].tolist() == [[-1, -np.inf], [4, -np.inf]]
    named = task_of(Composite("Dict", (("level", NUMBER),)), limits=(("level", (295, None)),))
    assert read_text(log_of([299, 290]), named).extras["excess"][0].item() == 5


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
    monkeypatch.setattr(demonstrations, limit, value)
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


def test_a_time_column_that_cannot_be_read_is_named(capsys):
    assert read_text(timed(["dawn", "dusk"])).valid.sum() == 1
    assert "column time: 'dawn' is no time" in capsys.readouterr().err
