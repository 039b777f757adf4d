import ctypes
import itertools
import os
import re
import shutil
import subprocess
import zipfile
from dataclasses import replace
from pathlib import Path

import fmpy
import keras
import numpy as np
import pytest
from fmpy.fmi2 import FMU2Slave
from gymnasium import spaces
from helpers import Rig, quick
from policies import random_policy, task_of

import d4pg
from d4pg.cli import main
from d4pg.commands.export import export, to_c, to_onnx
from d4pg.commands.export.model import ExportedLaw, TensorModel
from d4pg.policy.deployed import Policy
from d4pg.policy.graph import NUMPY
from d4pg.policy.stored import StoredPolicy
from d4pg.policy.tracking import PidGains

STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
CORTEX_M4 = ["arm-none-eabi-gcc", "-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16", "-Os"]
FMI_HEADERS = Path(fmpy.__file__).parent / "c-code"
LOOP = spaces.Dict(level=spaces.Box(-np.inf, np.inf, (1,)), wanted=spaces.Box(0, 2, (1,)))
MEMORY, TRACKING = {"memory": (0.5, 0.9)}, {"tracking": (("level", "wanted"),)}
PI = {"residual": 0.2, "pid": PidGains((0,), (0,), (0.5,), (0.1,), (0.0,), (0.0,))}
LAWS = {
    "memory": MEMORY,
    "tracking": MEMORY | TRACKING,
    "a residual on pi": MEMORY | TRACKING | PI,
    "a rate limit": MEMORY | TRACKING | {"frame_stack": 2, "action_repeat": 2, "max_action_change": (10.0,)},
}
NAMED = ["onnx", "litert", "savedmodel", "keras"]
READINGS = np.float32([[0, 1, 0], [9.9e18] * 3, [0, np.nan, 0], [np.inf, 0, 0], [0, 0, -1.5e19], [1e19, 0, 0]])
ARE_BAD = [False, False, True, True, True, True]
CALLER = """#include "law.h"
law_state state;
const unsigned long state_size = sizeof state;
int take_over(const float *action) { return law_take_over(&state, action); }
int step(const float *observation, float *action) { return law_step(&state, observation, action); }
"""


def save(task=None, path="policy.npz", **options):
    random_policy(task or task_of(), **options).write(Path(path))
    return path


def loop_policy():
    return save(task_of(LOOP, step_seconds=0.5, **LAWS["a rate limit"]), seed=7)  # it does not saturate


class Compiled:
    """An exported header, called as a user's program calls it."""

    def __init__(self, *flags):
        Path("law.h").write_text(to_c.header(ExportedLaw(StoredPolicy.read("policy.npz")), "law"))
        Path("caller.c").write_text(CALLER)
        subprocess.run(["cc", "-std=c99", *flags, "-fPIC", "-c", "caller.c"], check=True)
        subprocess.run(["cc", "-shared", "caller.o", "-lm", "-o", "law.so"], check=True)
        self.library = ctypes.CDLL(str(Path("law.so").resolve()))

    def take_over(self, *action):
        return self.library.take_over((ctypes.c_float * len(action))(*action))

    def step(self, *observation):
        action = ctypes.c_float(-123)
        status = self.library.step((ctypes.c_float * len(observation))(*observation), ctypes.byref(action))
        return status, action.value

    def state(self):
        size = ctypes.c_ulong.in_dll(self.library, "state_size").value
        return bytes((ctypes.c_char * size).in_dll(self.library, "state"))


@pytest.mark.filterwarnings("ignore:.*holds its action")
@pytest.mark.parametrize(("name", "flag"), [*((name, "-O2") for name in LAWS), ("a rate limit", "-ffast-math")])
def test_c_in_closed_loop_takes_over_holds_while_a_sensor_fails_and_acts_as_load_policy(name, flag):
    policy, law = d4pg.load_policy(save(task_of(LOOP, **LAWS[name]), seed=7)), Compiled("-O2", flag)
    faults, take_overs = {0: np.nan, 11: np.nan, 12: np.inf, 13: -1e30, 30: np.nan, 40: np.nan}, {0: 19.0, 40: 71.0}
    level, valves = 0.38, []
    for step in range(60):
        if step in take_overs:
            valves.append(take_overs[step])
            policy.reset(action=valves[-1:]), law.take_over(valves[-1])
        reading, before = faults.get(step, level), law.state()
        status, valve = law.step(reading, 1.0)
        assert valve == pytest.approx(policy({"level": [reading], "wanted": [1.0]}).item(), abs=2e-3)
        assert status == (step in faults) == policy.bad_input
        assert abs(valve - valves[-1]) <= LAWS[name].get("max_action_change", [100])[0]
        if step in faults:
            assert valve == valves[-1] and law.state() == before
        level += 0.2 * (valve / 50 - level)
        valves.append(valve)
    assert len(set(valves)) > 10, "a saturated valve would agree with anything"


def test_c_holds_the_pi_loops_of_a_residual_policy():
    stored = random_policy(task_of(LOOP, **LAWS["a residual on pi"]))
    for weights in stored.network.actor.weights:
        weights[:] = 0
    stored.write(Path("policy.npz"))
    law = Compiled()
    law.take_over(19.0)
    assert law.step(1.0, 1.0) == (0, pytest.approx(19, abs=1e-4)), "there is no bump"
    # An error of 0.2 gives 50 * 0.5 * 0.2 at once, and 50 * 0.1 * 0.2 in each step.
    assert [law.step(0.8, 1.0)[1] for _ in range(3)] == pytest.approx([25, 26, 27], abs=1e-4)


def test_c_takes_over_from_the_nearest_bound_and_reports_a_position_that_is_not_finite():
    loop_policy()
    law = Compiled()
    for position, held in ((150, 100), (-9, 0)):
        assert law.take_over(position) == 0 and law.step(np.nan, 1.0) == (1, held)
    assert law.take_over(np.nan) == 1 and law.step(np.nan, 1.0) == (1, -123)


@pytest.mark.filterwarnings("ignore:.*holds its action")
def test_the_advice_on_when_to_run_a_corrected_controller_holds_through_a_bad_input():
    def controller(observation):
        return [50 + 40 * observation[0]]

    policy = d4pg.load_policy(save(task_of(residual=0.2, action_repeat=3, max_action_change=(50.0,))), controller)
    law, good_periods = Compiled(), 0
    assert "Do not count a period with a bad input" in " ".join(Path("law.h").read_text().replace("*", "").split())
    for step in range(14):
        observation = np.float32([step / 20, np.nan if step == 4 else 0, 0])
        if good_periods % 3 == 0:
            suggestion = controller(observation)
        status, valve = law.step(*observation, *suggestion)
        good_periods += status == 0
        assert valve == pytest.approx(policy(observation).item(), abs=2e-3)


def test_onnx_recovers_from_a_huge_reading_but_not_from_a_memory_that_is_not_finite():
    task = task_of(LOOP, memory=(0.0, 0.5, 0.75, 0.875, 0.94, 0.97), **TRACKING)  # six such squares overflow float32
    run = to_onnx.load(d4pg.export(save(task), "onnx", "a.onnx"))
    size = TensorModel(ExportedLaw(StoredPolicy.read("policy.npz"))).inputs["memory"]
    memory = np.zeros((1, *size), np.float32)
    for level in (9e18, 1.0, 1.0):
        results = run(observations=np.float32([[level, 1]]), memory=memory)
        memory = results["next_memory"]
        assert np.isfinite(results["actions"]).all()
    assert np.isnan(run(observations=np.float32([[1, 1]]), memory=memory * np.nan)["actions"]).all()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_c_and_load_policy_call_the_same_readings_bad():
    policy, law = d4pg.load_policy(save()), Compiled()
    for reading, is_bad in zip(READINGS, ARE_BAD, strict=True):
        policy(reading)
        assert policy.bad_input == law.step(*reading)[0] == is_bad


def test_c_writes_nothing_until_it_has_an_action_and_an_empty_mask_is_a_bad_input():
    save(task_of(spaces.Box(-1, 1, (1,)), spaces.Discrete(3), masked=True))
    law = Compiled()
    assert law.step(np.nan, 1, 1, 1) == (1, -123)
    assert law.step(0.5, 0, 0, 1) == (0, 2)
    assert law.step(0.5, 0, 0, 0) == (1, 2)


def test_the_header_lists_its_signals_and_what_the_network_is_blind_to(capsys):
    stored = random_policy(task_of(LOOP, step_seconds=8.0, action_repeat=4))
    stored.network.normalisers["vector"].mean[:], stored.network.normalisers["vector"].scale[:] = (3, 1.5), (2, 0)
    stored.write(Path("policy.npz"))
    comment, _, code = d4pg.export("policy.npz", "c", "law.h").read_text().partition("*/")
    assert "observation[0]  level: no declared bounds; the normaliser clips it to -2 to 8\n" in comment
    assert "observation[1]  wanted: 0 to 2; constant at 1.5 in training" in comment
    assert "action[0]  action_0: 0 to 100\n" in comment
    assert "period is 2 s" in comment and "for 4 of them" in comment and "law_PERIOD_SECONDS 2.0" in code
    assert "constant in training: 'wanted'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("file", "name"), [("2 fast; int x", "policy_2_fast__int_x"), ("größe", "gr__e"), ("_", "policy")]
)
def test_any_name_of_a_file_or_a_signal_stays_text(file, name, capsys):
    keys = ["*/ #error /*", 'a"<b>&\n\x00??/', "Süd $x\\", "period", "valve"]
    box = spaces.Box(0, 1, (1,))
    save(task_of(spaces.Dict([(key, box) for key in keys]), spaces.Dict(valve=box)))
    shutil.copy(d4pg.export("policy.npz", "c", f"{file}.h"), "a.h")
    Path("main.c").write_text(f'#include "a.h"\n#include "a.h"\nvoid f({name}_state *s) {{ {name}_reset(s); }}\n')
    subprocess.run(["cc", "-std=c99", *STRICT, "-fsyntax-only", "main.c"], check=True)
    model = fmpy.read_model_description(d4pg.export("policy.npz", "fmu", f"{file}.fmu"))
    names = [variable.name for variable in model.modelVariables[:6]]
    assert names == [keys[0], 'a"<b>&<U+000A><U+0000>??/', *keys[2:], "valve_output"]
    assert [variable.name for variable in model.modelVariables[6:8]] == ["initial_valve_output", "period_parameter"]
    assert "parameter 'period' is named 'period_parameter'" in capsys.readouterr().err


def test_a_program_for_the_first_header_still_compiles_also_for_a_microcontroller():
    d4pg.export(loop_policy(), "c", "law.h")
    Path("main.c").write_text(
        '#include "law.h"\nstatic law_state state;\nfloat observation[law_OBSERVATIONS], action[LAW_ACTIONS];\n'
        "void start(void) { law_reset(&state); }\nvoid tick(void) { law_step(&state, observation, action); }\n"
    )
    has_arm = shutil.which(CORTEX_M4[0]) or os.getenv("D4PG_REQUIRE_NAMESPACES")
    for command in [["cc", "-O2"], CORTEX_M4] if has_arm else [["cc", "-O2"]]:
        subprocess.run([*command, "-std=c99", *STRICT, "-c", "main.c"], check=True)


def test_without_a_compiler_the_header_is_still_written(monkeypatch, capsys):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert d4pg.export(save(), "c", "a.h").exists() and "no C compiler" in capsys.readouterr().err
    with pytest.raises(d4pg.Refusal, match="no C compiler"):
        d4pg.export("policy.npz", "fmu", "a.fmu")
    monkeypatch.setenv("CC", 'gcc "')
    with pytest.raises(d4pg.Refusal, match="CC is not a command"):
        d4pg.export("policy.npz", "c", "b.h")
    monkeypatch.setenv("CC", " ")
    assert to_c.compiler() == ["cc"]


class Unit:
    """An exported FMU, whose variables go by name."""

    def __init__(self, path):
        self.model, self.folder = fmpy.read_model_description(path), fmpy.extract(path, Path("unit").resolve())
        self.at = {variable.name: variable.valueReference for variable in self.model.modelVariables}
        self.fmu = fmpy.instantiate_fmu(self.folder, self.model)

    def start(self, take_over=False, **values):
        self.fmu.reset(), self.fmu.setupExperiment(startTime=0), self.fmu.enterInitializationMode()
        self.fmu.setBoolean([self.at["take_over"]], [take_over])
        self.fmu.setReal([self.at[name] for name in values], list(values.values()))
        self.fmu.exitInitializationMode()
        self.time = 0.0

    def step(self, length, **values):
        self.fmu.setReal([self.at[name] for name in values], list(values.values()))
        self.fmu.doStep(self.time, length)
        self.time += length
        return self.fmu.getReal([self.at["action_0"]])[0]


def test_the_fmu_samples_on_its_own_clock_whatever_the_communication_step():
    policy, unit = d4pg.load_policy(loop_policy()), Unit(d4pg.export("policy.npz", "fmu", "law 1.fmu"))
    assert float(unit.model.defaultExperiment.stepSize) == 0.25 and "delay" in unit.model.description
    valve = unit.model.modelVariables[2]
    assert (valve.name, float(valve.min), float(valve.max)) == ("action_0", 0, 100)
    policy.reset(action=[19.0])
    levels = np.sin(np.arange(40) / 3)
    expected = [policy({"level": [level], "wanted": [1.0]}).item() for level in levels]
    for lengths in ([0.25], [0.001] * 250, [0.1, 0.15], [0.25 / 3] * 3):
        unit.start(take_over=True, initial_action_0=19, wanted=1)
        for level, wanted in zip(levels, expected, strict=True):
            # Whatever the inputs do between samples is not seen.
            held = {unit.step(length, level=-9 if index else level) for index, length in enumerate(lengths)}
            assert list(held) == pytest.approx([wanted], abs=2e-3)
    unit.start(level=0.5, wanted=1)
    policy.reset()
    assert unit.step(1.25) == pytest.approx([policy({"level": [0.5], "wanted": [1]}).item() for _ in range(5)][-1])


def test_the_fmu_holds_on_a_bad_input_takes_a_period_and_refuses_another_guid(capsys):
    unit = Unit(d4pg.export(save(), "fmu", "law.fmu"))
    assert "gave no dt" in capsys.readouterr().err
    unit.start()
    first, second = (unit.step(0.001, observation_0=value) for value in (1, 2))
    assert first != second and unit.step(0.001, observation_0=np.nan) == second
    assert unit.fmu.getBoolean([unit.at["bad_input"]])[0]
    unit.start(period=0.003)
    outputs = [unit.step(0.001, observation_0=value) for value in range(9)]
    assert [len(list(run)) for _, run in itertools.groupby(outputs)] == [3, 3, 3]
    with pytest.raises(Exception, match="fmi2ExitInitializationMode"):
        unit.start(take_over=True, initial_action_0=np.nan)
    with pytest.raises(Exception, match="instantiate"):
        FMU2Slave(guid="{0}", unzipDirectory=unit.folder, modelIdentifier="law").instantiate()


def test_the_sources_of_two_fmus_link_into_one_program():
    for name in ("left", "right"):
        fmpy.extract(d4pg.export(save(), "fmu", f"{name}.fmu"), Path(name).resolve())
    Path("main.c").write_text(
        "const char *left_fmi2GetVersion(void), *right_fmi2GetVersion(void);\n"
        "int main(void) { return *left_fmi2GetVersion() != '2' || *right_fmi2GetVersion() != '2'; }\n"
    )
    sources = ["main.c", "left/sources/unit.c", "right/sources/unit.c"]
    subprocess.run(["cc", "-std=c99", *STRICT, f"-I{FMI_HEADERS}", *sources, "-lm", "-o", "both"], check=True)
    subprocess.run(["./both"], check=True)


def contents_of(path):
    if path.suffix in (".fmu", ".keras"):
        return b"".join(zipfile.Path(path, name).read_bytes() for name in zipfile.ZipFile(path).namelist())
    return b"".join(file.read_bytes() for file in [path, *path.rglob("*")] if file.is_file())


@pytest.mark.parametrize("kind", export.FORMATS)
def test_an_export_holds_no_argument_or_path_and_hides_no_bad_input(kind):
    stored = random_policy(task_of(max_action_change=(5.0,)))
    replace(stored, env=f"{Path.home()}/plant.py:Plant", env_kwargs={"token": "s3cr3t"}).write(Path("policy.npz"))
    path = d4pg.export("policy.npz", kind, f"law.{kind}")
    contents = contents_of(path)
    for private in ("s3cr3t", "plant.py", f"{Path.home()}/", str(Path.cwd()), str(Path(d4pg.__file__).parent)):
        assert private.encode() not in contents
    if kind in NAMED:
        results = export.backend(kind)[1](path)(observations=READINGS, memory=np.full((6, 1), 0.25, np.float32))
        assert np.isnan(results["actions"][:, 0]).tolist() == ARE_BAD
        assert (results["next_memory"][:, 0] == 0.25).tolist() == ARE_BAD


@pytest.mark.parametrize("kind", NAMED)
def test_named_tensors_take_over_by_the_formulas_that_the_file_gives(kind, capsys):
    valves = spaces.Dict(feed=spaces.Box(0, 100, (1,)), trim=spaces.Box(-6, 2, (1,)))
    stored = random_policy(task_of(LOOP, valves, **LAWS["a rate limit"] | {"max_action_change": (3.0, 0.5)}), lstm=True)
    stored.write(Path("policy.npz"))
    path, policy = d4pg.export("policy.npz", kind, f"law.{kind}"), d4pg.load_policy("policy.npz")
    formulas = "memory[0] = (feed - 50) / 50, memory[1] = (trim + 2) / 4."
    assert formulas in capsys.readouterr().out and formulas.encode() in contents_of(path)
    run, size = export.backend(kind)[1](path), int(re.search(rb"memory \[batch, (\d+)", contents_of(path))[1])
    for feed, trim in [(80, -5), (150, 1)]:  # the second is past a bound
        memory = np.zeros((1, size), np.float32)
        memory[0, :2] = (feed - 50) / 50, (trim + 2) / 4
        policy.reset(action={"feed": [feed], "trim": [trim]})
        for step, level in enumerate([0.2, 0.4, 0.5, 0.7, 0.6]):
            results = run(observations=np.float32([[level, 1]]), memory=memory)
            action, memory = results["actions"][0], results["next_memory"]
            assert action == pytest.approx(spaces.flatten(valves, policy({"level": level, "wanted": 1})), abs=2e-3)
            assert step or abs(action[0] - min(feed, 100)) <= 3


def test_a_policy_with_no_critic_plays_and_exports():
    stored = random_policy(task_of(LOOP, **LAWS["tracking"]))
    bare = replace(stored, network=replace(stored.network, critic=None, support=None))
    bare.write(Path("policy.npz"))
    action = d4pg.load_policy("policy.npz")({"level": 0, "wanted": 1})
    assert action == Policy(stored)({"level": 0, "wanted": 1})
    assert d4pg.export("policy.npz", "onnx", "a.onnx").exists()


def test_an_export_of_a_residual_policy_is_the_correction_and_its_advice_is_right(capsys):
    def controller(observation):
        return [200 * observation[0]]

    policy = d4pg.load_policy(save(task_of(residual=0.2)), controller)
    run = to_onnx.load(d4pg.export("policy.npz", "onnx", "a.onnx"))
    assert "Clip your controller's action to the bounds, add the correction, and clip again" in capsys.readouterr().out
    for row in np.float32([[-1, 1, 0], [0.25, 0, 1], [1, -1, 0]]):
        total = np.clip(controller(row), 0, 100) + run(observations=row[None])["actions"][0]
        assert np.clip(total, 0, 100) == pytest.approx(policy(row), abs=1e-4)


def test_an_export_says_that_a_corrected_controller_runs_at_the_policys_own_rate(capsys):
    d4pg.export(save(task_of(residual=0.2, action_repeat=4)), "onnx", "a.onnx")
    assert "controller only in the first of every 4 periods" in capsys.readouterr().out


def test_a_dict_is_flattened_in_the_order_of_its_space_also_with_a_camera():
    space = spaces.Dict(camera=spaces.Box(0, 255, (8, 8, 1), np.uint8), speed=spaces.Box(-1, 1, (2,)), seed=0)
    policy, observation = d4pg.load_policy(save(task_of(space))), space.sample()
    assert Compiled().step(*spaces.flatten(space, observation))[1] == pytest.approx(policy(observation)[0], abs=1e-3)


def test_a_mask_covers_only_the_choices_of_a_mixed_space():
    acted = spaces.Tuple([spaces.Box(0, 5, (1,)), spaces.MultiDiscrete([2, 3], start=[1, -1])])
    policy = d4pg.load_policy(save(task_of(action_space=acted, masked=True)))
    run, mask = to_onnx.load(d4pg.export("policy.npz", "onnx", "a.onnx")), [0, 1, 1, 0, 0]
    (action,) = run(observations=np.float32([[1, 0, 0]]), mask=np.float32([mask]))["actions"]
    assert action == pytest.approx([policy([1, 0, 0], mask)[0].item(), 2, -1], abs=1e-4)


def test_whole_numbers_are_rounded():
    policy = d4pg.load_policy(save(task_of(action_space=spaces.Box(-3, 40, (2,), np.int32))))
    d4pg.export("policy.npz", "c", "a.h")
    assert to_c.run(Path("a.h"), "a", np.zeros((1, 1, 3))).ravel().tolist() == policy([0, 0, 0]).tolist()


def test_c_has_every_operation():
    assert {*to_c.C, "reshape"} == set(NUMPY)


def test_an_export_that_differs_is_not_kept_and_nothing_is_overwritten(monkeypatch, capsys):
    Path("mine").write_text("mine")
    assert main(["export", save(), "--format", "onnx", "--output", "mine"]) == 2
    monkeypatch.setattr(to_onnx, "load", lambda path: lambda observations: {"actions": observations[:, :1] * np.nan})
    monkeypatch.setitem(to_c.C, "tanh", to_c.C["sigmoid"])
    for kind in ("onnx", "c", "fmu"):
        assert main(["export", "policy.npz", "--format", kind, "--output", "new"]) == 1
        assert "differs from the policy" in capsys.readouterr().err
    assert sorted(path.name for path in Path().iterdir()) == ["mine", "policy.npz"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        quick(ENV="simulators:Disguised", USE_BATCH_NORM=True),
        quick("PPO", ENV="simulators:PicturedChoice", RECURRENT=True, FRAME_STACK=2),
        quick("A3C", ENV="simulators:Privileged", CRITIC_ONLY="truth"),
    ],
)
def test_the_learners_own_networks_pass_each_formats_comparison(settings):
    Rig(**settings).shake().save()
    for kind in (*NAMED, "c"):  # an FMU holds the C header
        assert main(["export", "policy.npz", "--format", kind, "--output", f"out/policy.{kind}"]) == 0


def test_a_keras_file_needs_no_d4pg():
    policy = d4pg.load_policy(save())
    d4pg.export("policy.npz", "keras", "policy.keras")
    with zipfile.ZipFile("policy.keras") as archive:
        config = archive.read("config.json").decode()
    assert {module.partition(".")[0] for module in re.findall(r'"module": "(.*?)"', config)} == {"keras"}
    assert "d4pg" not in config
    model = keras.saving.load_model("policy.keras")
    assert model(np.float32([[0.5, 1, 0]])).numpy().item() == pytest.approx(policy([0.5, 1, 0]).item(), abs=1e-4)
