import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

from d4pg.cli import main


def write_run(folder, returns, every=100, **settings):
    Path(folder).mkdir(parents=True)
    config = {"ENV": "Pendulum-v1", "ALGO": "D4PG", "RUN_DIR": folder, **settings}
    Path(folder, "config.json").write_text(json.dumps(config))
    lines = [f"{index},{index * every},{value},{2 * value}" for index, value in enumerate(returns)]
    Path(folder, "eval.csv").write_text("\n".join(["seconds,env_steps,mean_return,double", *lines]))


@pytest.fixture
def plot(monkeypatch):
    """Runs the command, and gives its figure without rendering it."""
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))

    def plot(*words):
        assert main(["plot", *words, "--output", "a.png"]) == 0
        return figures[-1]

    return plot


def labels(figure):
    return [text.get_text().replace("\n", " ") for text in figure.legends[0].texts]


def last_point(figure, curve=0):
    """The band's bottom, the curve and the band's top, at the right-hand end of the first panel."""
    axes = figure.axes[0]
    x, centre = axes.lines[curve].get_xydata()[-1]
    outline = axes.collections[curve].get_paths()[0].vertices
    band = outline[outline[:, 0] == x, 1]
    return pytest.approx([band.min(), centre, band.max()])


def test_runs_that_differ_only_by_seed_are_one_band(plot):
    for seed, value in enumerate([1, 2, 9]):
        write_run(f"runs/{seed}", [0, value], RANDOM_SEED=seed, TAU=1)
    write_run("runs/other", [0, 5], TAU=2)
    write_run("runs/ppo", [3], ALGO="PPO")
    assert labels(plot("runs")) == ["D4PG, TAU=1", "D4PG, TAU=2", "PPO"]
    assert last_point(plot("runs", "--x", "seconds")) == [1, 2, 9]
    assert last_point(plot("runs", "--y", "double")) == [2, 4, 18]


def test_a_band_covers_only_what_all_its_runs_cover_and_skips_no_blow_up(plot):
    write_run("runs/a", [0, 4, 8], every=200)
    write_run("runs/b", [2, np.nan, 2, 2])
    x, y = plot("runs", "--band", "ci").axes[0].lines[0].get_xydata().T
    assert x.tolist() == [0, 100, 200, 300] and y == pytest.approx([1, np.nan, 3, 4], nan_ok=True)


def test_the_interquartile_mean_and_its_interval(plot):
    for seed, value in enumerate([0, 1, 2, 3, 4, 9, 10, 1000]):
        write_run(f"eight/{seed}", [value])
    assert plot("eight", "--band", "ci").axes[0].lines[0].get_ydata() == [(2 + 3 + 4 + 9) / 4]
    # A resample's middle two are both 8 if it has three 8s or more, which is 5.1% of the time, and both 0 in 74%.
    for seed, value in enumerate([0, 0, 0, 8]):
        write_run(f"four/{seed}", [0, value])
    assert last_point(plot("four", "--band", "ci")) == [0, 0, 8]
    # Of seven, the middle five are averaged. Resamples with four 5s or more make up 1.0%, and with three or more 6.5%.
    for seed, value in enumerate([0] * 6 + [5]):
        write_run(f"seven/{seed}", [0, value])
    assert last_point(plot("seven", "--band", "ci")) == [0, 0, 2]


def test_tasks_are_scaled_alike_and_resampled_each_by_itself(plot):
    ends = {("A-v0", 1): 1000, ("A-v0", 2): 0, ("B-v0", 1): -1, ("B-v0", 2): -2}
    for ((env, tau), end), seed in itertools.product(ends.items(), range(2)):
        write_run(f"runs/{env}{tau}{seed}", [0 if env == "A-v0" else -3, end], ENV=env, TAU=tau)
    figure = plot("runs", "--aggregate", "--band", "ci")
    assert len(figure.axes) == 1 and last_point(figure, 0) == [1, 1, 1]
    assert last_point(figure, 1) == [0.25] * 3, "the seeds of each task agree, so only mixing tasks would give a band"


def test_every_task_weighs_the_same_whatever_its_runs_and_its_length(plot, capsys):
    write_run("runs/a", [0, 1], ENV="A-v0")
    for seed in range(3):
        write_run(f"runs/b{seed}", [1, 0], every=1000, ENV="B-v0")
    assert plot("runs", "--aggregate").axes[0].lines[0].get_xydata().tolist() == [[0, 0.5], [1, 0.5]]
    assert "first 1 runs of each" in capsys.readouterr().err
    write_run("runs/c", [0, 1], ENV="A-v0", ALGO="PPO")
    assert main(["plot", "runs", "--aggregate", "--output", "a.png"]) == 2
    assert "PPO has no run on B-v0" in capsys.readouterr().err


def test_an_ablation_has_one_legend_and_a_look_of_its_own_for_each_curve(plot):
    grid = itertools.product(["A-v0", "B-v0"], [1, 5], [0.0, 0.3], ["soap", "adam"])
    for index, (env, steps, alpha, optimiser) in enumerate(grid):
        varied = {"N_STEP_RETURNS": steps, "PRIORITY_ALPHA": alpha, "OPTIMISER": optimiser}
        write_run(f"runs/{index:02}", [0, 1], ENV=env, MAX_ENV_STEPS=len(env) + (env == "A-v0"), **varied)
    figure = plot("runs")
    assert len(labels(figure)) == 8 and labels(figure)[1] == "N_STEP_RETURNS=1, PRIORITY_ALPHA=0.0, OPTIMISER=adam"
    first, second = ([(line.get_color(), line.get_linestyle()) for line in axes.lines] for axes in figure.axes)
    assert first == second and len(set(first)) == 8 and [dashes for _, dashes in first] == ["-", "--"] * 4


def test_names_may_hold_what_folders_hold(plot):
    for folder in ("TAU=1", "b", "c"):
        write_run(folder, [0, 1])
    assert labels(plot("N=5=TAU=1", "_ours $x$=b", "_ours $x$=c")) == ["N=5", r"_ours \$x\$"]
    assert labels(plot("TAU=1")) == ["D4PG"]


def test_labels_name_presets_code_and_arguments_briefly_and_withhold_text(plot):
    write_run("presets/a", [0], PRESET="large", DENSE1_SIZE=256)
    write_run("presets/b", [0], DENSE1_SIZE=64)
    assert labels(plot("presets")) == ["PRESET=large", "PRESET=None"]
    for name in "ab":
        write_run(f"code/{name}", [0], CONTROLLER=f"/some/where.py:{name}")
        write_run(f"namesakes/{name}", [0], CONTROLLER=f"{name}.py:law")
        write_run(f"private/{name}", [0], ENV_KWARGS={"host": name, "gain": 2})
        write_run(f"shared/{name}", [0], ENV_KWARGS={"mode": name}, SHARED_KWARGS=["mode"])
    assert labels(plot("code")) == ["CONTROLLER=a", "CONTROLLER=b"]
    assert labels(plot("namesakes")) == ["CONTROLLER=a.py:law", "CONTROLLER=b.py:law"]
    assert labels(plot("private")) == ["ENV_KWARGS[host]=<withheld> 1", "ENV_KWARGS[host]=<withheld> 2"]
    assert labels(plot("shared")) == ["ENV_KWARGS[mode]=a", "ENV_KWARGS[mode]=b"]


def test_runs_that_chose_differently_for_themselves_get_a_notice(plot, capsys):
    for seed, memory in enumerate([True, False]):
        write_run(f"runs/{seed}", [0, 1], MEMORY=memory, WARMUP_STEPS=5, found=["MEMORY", "WARMUP_STEPS"])
    write_run("runs/given", [0, 1], MEMORY=True, WARMUP_STEPS=5, found=["WARMUP_STEPS"])
    assert labels(plot("runs")) == ["MEMORY=automatic", "MEMORY=True"]
    (said,) = capsys.readouterr().err.splitlines()
    assert "different values of MEMORY for themselves (True, False)" in said


def test_a_sweeps_folder_stands_for_its_latest_sweep(plot, capsys):
    write_run("sweep/old", [0, 100])
    write_run("sweep/new", [0, 1])
    Path("sweep/runs.json").write_text(json.dumps({"runs": ["new", "not begun"]}))
    assert last_point(plot("sweep")) == [1, 1, 1] and "1 runs of earlier sweeps" in capsys.readouterr().err


def test_a_file_is_written_and_bad_requests_are_refused(capsys):
    write_run("run", [0, 1])
    assert main(["plot", "run", "--output", "a.png"]) == 0 and Path("a.png").read_bytes().startswith(b"\x89PNG")
    for words in (["run", "--output=a.txt"], ["a=nothing", "--output=a.png"], ["run", "--y=loss", "--output=a.png"]):
        assert main(["plot", *words]) == 2
    assert "one of: seconds, env_steps, mean_return, double" in capsys.readouterr().err
