import contextlib
import functools

import gymnasium
import numpy as np
import pytest
import simulators
from helpers import Rig, quick, raw_rollouts, rows, simulators_of

import d4pg
from d4pg.acting.monitors import RunawayGuard
from d4pg.cli import main
from d4pg.replay.transitions import Rollout

MODES = ["NextStep", "SameStep", "Disabled"]


def vector(mode, algo="D4PG", **kwargs):
    return quick(algo, ENV="simulators:vector", ENV_KWARGS={"mode": mode, **kwargs})


@pytest.mark.parametrize("mode", MODES)
def test_no_mode_loses_or_invents_a_step(mode):
    rig = Rig(raw_rollouts, **vector(mode), FRAME_STACK=2)
    reports = [rig.collect(steps, warm_up=True) for steps in (30, 3, 12, 45)]
    rollout = Rollout.join([report.experience for report in reports])
    assert sum(report.steps for report in reports) == rollout.valid.sum() > 65
    for index in range(3):
        own = rollout.map(lambda array, index=index: array[rollout.valid[:, index], index])
        counts, length = np.arange(len(own.rewards)), 3 + index
        assert own.rewards.tolist() == (counts + 1).tolist()
        older = counts - (counts % length > 0)
        assert own.observations["vector"].tolist() == [[index, a, index, b] for a, b in zip(older, counts, strict=True)]
        assert own.next_observations["vector"].tolist() == [[index, count, index, count + 1] for count in counts]
        assert own.first.tolist() == (counts % length == 0).tolist()
        assert own.ended.tolist() == (counts % length == length - 1).tolist()
        assert own.terminated.tolist() == (own.ended & (index == 1)).tolist()
    assert {episode.steps for report in reports for episode in report.episodes} == {3, 4, 5}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("by_info", [False, True])
def test_masks_hold_in_every_mode(mode, by_info):
    assert Rig(**vector(mode, kind="Masked", by_info=by_info)).collect(150, warm_up=True).steps > 130


@pytest.mark.parametrize("settings", [quick(ENV="simulators:Masked", ENV_KWARGS={"stuck_at": 4}), None])
def test_a_mask_that_allows_nothing_is_an_error_that_names_the_step(settings):
    with pytest.raises(d4pg.Refusal, match="allows nothing at step 4"):
        Rig(**settings or vector("SameStep", kind="Masked", stuck_at=4)).collect(60, warm_up=True)


@pytest.mark.slow
def test_every_command_works_on_a_vector(capsys):
    settings = vector("NextStep", "PPO", kind="Tracking") | {"RUN_DIR": "run", "NUM_AGENTS": 1, "DISCOUNT_RATE": 0.5}
    assert main(["check", f"ENV={settings['ENV']}", f"ENV_KWARGS={settings['ENV_KWARGS']}"]) == 0
    settings |= {"LAUNCHER": "inline", "REPRODUCIBLE": True, "RANDOM_SEED": 0}
    d4pg.train(**settings, MAX_ENV_STEPS=3000)
    assert d4pg.train(**settings, MAX_ENV_STEPS=12_000, RESUME=True).env_steps >= 12_000
    assert {row["steps"] for row in rows("run/episodes.csv")} == {"10"}
    assert d4pg.evaluate("run", 20, NUM_AGENTS=1).mean > -1.5  # doing nothing gives -4
    assert main(["play", "RUN_DIR=run"]) == 0
    said = capsys.readouterr().out
    assert "3 environments" in said and "10 steps" in said


def wrapped_masks():
    def make():
        return gymnasium.Wrapper(simulators.Masked())

    return gymnasium.wrappers.vector.RecordEpisodeStatistics(gymnasium.vector.SyncVectorEnv([make] * 2))


def test_masks_are_found_through_wrappers():
    assert Rig(**quick(ENV=wrapped_masks)).collect(60, warm_up=True).steps > 50


def test_a_seed_reaches_the_global_generators():
    draws = []
    for _ in range(2):
        np.random.seed()
        Rig(**vector("SameStep")).collect(3, warm_up=True)
        draws.append(np.random.random())
    assert draws[0] == draws[1]


def tanks(mode, lengths=(6, 7), wrapped=False):
    """A wrapped one can reset its rows one at a time only if its autoreset is disabled."""
    makers = [lambda length=length: simulators.Tank(length=length) for length in lengths]
    bare = gymnasium.vector.SyncVectorEnv(makers, autoreset_mode=mode)
    return gymnasium.wrappers.vector.TransformReward(bare, lambda rewards: rewards) if wrapped else bare


def valid_steps(rollout, column=0):
    return rollout.map(lambda array: array[rollout.valid[:, column], column])


@pytest.mark.parametrize("mode", MODES)
def test_a_vector_of_one_gives_the_steps_of_a_lone_simulator(mode):
    settings = {"ACTION_REPEAT": 4, "FRAME_STACK": 2, "CONTROLLER": lambda x: -np.float32(x) / 9, "NOISE_SCALE": 0.0}
    lone, row = (
        valid_steps(Rig(raw_rollouts, ENV=env, **settings).collect(12, warm_up=True).experience)
        for env in (simulators.Tank, lambda: tanks(mode, [6]))
    )
    assert len(row.rewards) >= 8 and lone.rewards[0] == pytest.approx(-32 + 80 / 9)
    for name in vars(row).keys() - {"extras"}:
        assert vars(row)[name].tobytes() == vars(lone)[name][: len(row.rewards)].tobytes(), name


@pytest.mark.parametrize("mode", MODES)
def test_a_repeat_in_a_vector_never_spans_a_reset(mode):
    rollout = Rig(raw_rollouts, ENV=lambda: tanks(mode), ACTION_REPEAT=3).collect(60, warm_up=True).experience
    for column in (0, 1):
        steps = valid_steps(rollout, column)
        before, after = (each["vector"][:, 0] for each in (steps.observations, steps.next_observations))
        flows = 10 * steps.actions[:, 0]
        repeats = np.rint((after - before) / flows).astype(int)
        assert (repeats[~steps.ended] == 3).all() and set(repeats) <= {1, 2, 3} and steps.ended.sum() > 5
        paid = [-np.abs(b + f * np.arange(1, n + 1)).sum() for b, f, n in zip(before, flows, repeats, strict=True)]
        assert steps.rewards == pytest.approx(paid, abs=1e-3)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("wrapped", "lengths"), [(False, (None, 3)), (True, (None, None))])
def test_a_cut_resets_the_plant(mode, wrapped, lengths):
    rig = Rig(raw_rollouts, ENV=lambda: tanks(mode, lengths, wrapped), MAX_EP_LENGTH=5)
    steps = valid_steps(rig.collect(2 * 20, warm_up=True).experience)
    assert steps.first.tolist() == [True, False, False, False, False] * 4
    assert (steps.observations["vector"][steps.first] == 8).all()


def test_a_cut_that_cannot_reset_the_plant_keeps_the_rate_limit():
    settings = {"ENV": lambda: tanks("SameStep", (None, 3), wrapped=True), "MAX_EP_LENGTH": 5, "MAX_ACTION_CHANGE": 1}
    steps = valid_steps(Rig(raw_rollouts, **settings).collect(2 * 70, warm_up=True).experience)
    assert steps.ended.sum() == 14 and 0 < np.abs(np.diff(steps.observations["last_action"], axis=0)).max() <= 0.1


@pytest.mark.parametrize("kind", [gymnasium.vector.SyncVectorEnv, gymnasium.vector.AsyncVectorEnv])
def test_the_limit_that_each_row_declares_is_enforced(kind):
    def declaring(limit):
        tank = simulators.Tank(length=None)
        tank.max_episode_steps = limit
        return tank

    rig = Rig(raw_rollouts, ENV=lambda: kind([functools.partial(declaring, limit) for limit in (3, 4)]))
    with contextlib.closing(rig.agent):
        rollout = rig.collect(2 * 12, warm_up=True).experience
    assert rollout.ended.sum(0).tolist() == [4, 3] and (rollout.observations["vector"][rollout.first] == 8).all()


class CuttingColumnZero:
    """A guard that cuts each episode of the first column at its second step."""

    def runs_away(self, column, reward, first_step):
        return column == 0 and not first_step


@pytest.mark.parametrize(
    ("mode", "wrapped", "taken"),
    [(None, False, 28), *[(mode, False, 28) for mode in MODES], *zip(MODES, [True] * 3, [8, 10, 28], strict=True)],
)
def test_after_a_runaway_is_cut_the_next_episode_starts_from_a_reset(mode, wrapped, taken, monkeypatch):
    rig = Rig(raw_rollouts, ENV=(lambda: tanks(mode, wrapped=wrapped)) if mode else simulators.Tank, ENVS_PER_AGENT=2)
    monkeypatch.setattr(RunawayGuard, "runs_away", CuttingColumnZero().runs_away)
    report = rig.collect(2 * 28, warm_up=True)
    steps = valid_steps(report.experience)
    assert len(steps.first) == taken
    assert steps.first[::2].all() and steps.ended[1::2].all() and not steps.terminated.any()
    assert (steps.observations["vector"][::2] == 8).all()
    assert {episode.ending for episode in report.episodes} == {"runaway", "time_limit"}


def test_a_vector_whose_rows_are_all_lost_is_reset():
    def endless():
        return gymnasium.vector.SyncVectorEnv([lambda: simulators.Tank(length=None, blows_up_at=3)] * 2)

    report = Rig(raw_rollouts, ENV=endless).collect(2 * 9, warm_up=True)
    assert report.experience.valid[:, 0].tolist() == [True, True, False] * 3
    assert len(report.episodes) == 6 and all(episode.failed for episode in report.episodes)


class StableBaselines:
    """The interface of Stable-Baselines3's VecEnv."""

    observation_space, action_space = simulators.Tank.observation_space, simulators.Tank.action_space

    def __init__(self, count):
        self.num_envs, self.tanks = count, [simulators.Tank(length=3) for _ in range(count)]

    def reset(self):
        return np.array([tank.reset()[0] for tank in self.tanks])

    def step_wait(self):
        raise AssertionError("step() is enough")

    def step(self, actions):
        levels, rewards, _, ended, infos = zip(*map(simulators.Tank.step, self.tanks, actions), strict=True)
        for level, info in zip(levels, infos, strict=True) if ended[0] else ():
            info |= {"terminal_observation": level, "TimeLimit.truncated": True}
        return self.reset() if ended[0] else np.array(levels), np.array(rewards), np.array(ended), list(infos)


@pytest.mark.parametrize("count", [1, 2])
def test_a_stable_baselines_vector_is_stepped_as_one(count):
    report = Rig(raw_rollouts, ENV=StableBaselines, ENV_KWARGS={"count": count}).collect(6 * count, warm_up=True)
    rollout = report.experience
    assert rollout.valid.all() and rollout.ended[2::3].all() and not rollout.terminated.any()
    moves = rollout.next_observations["vector"] - rollout.observations["vector"]
    assert moves == pytest.approx(10 * rollout.actions, abs=1e-4) and report.episodes[0].info["mass"] == 1


@pytest.mark.parametrize("count", [1, 2])
def test_a_vector_of_an_unknown_kind_is_refused_as_one(count):
    members = {name: member for name, member in vars(StableBaselines).items() if name in ("__init__", "reset", "step")}
    spaces = {"observation_space": StableBaselines.observation_space, "action_space": StableBaselines.action_space}
    with pytest.raises(d4pg.Refusal, match=f"vector of {count} environment"):
        Rig(ENV=type("Unknown", (), members | spaces), ENV_KWARGS={"count": count}).collect(2, warm_up=True)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_what_the_rows_declare_is_found_in_any_process(mode):
    def pendulums(*wrappers):
        return gymnasium.make_vec("Pendulum-v1", 2, mode, wrappers=wrappers, max_episode_steps=300)

    with contextlib.closing(simulators_of(pendulums)) as batch:
        assert (batch.envs[0].limit, batch.task.step_seconds) == (300, 0.05)
    for wrapper in (gymnasium.wrappers.NormalizeObservation, gymnasium.wrappers.NormalizeReward):
        with pytest.raises(d4pg.Refusal, match=wrapper.__name__):
            simulators_of(functools.partial(pendulums, wrapper))
