import dataclasses

import numpy as np
import pytest
from helpers import Rig, finish, quick, raw_rollouts, source_of
from numpy.lib.recfunctions import structured_to_unstructured
from simulators import Tracking

from d4pg.acting.evaluator import Evaluator, summarise
from d4pg.acting.exploration import Noise, noise_share
from d4pg.acting.jobs import Collect, Episode, Evaluate
from d4pg.policy.preprocessing import Preprocessing
from d4pg.training.plan import make_plan
from d4pg.training.workers import RunWorkers


def test_no_step_is_lost_repeated_or_carried_across_a_reset():
    rig = Rig(ENV="simulators:Counting", ENVS_PER_AGENT=3, NUM_AGENTS=2, index=1, N_STEP_RETURNS=3, DISCOUNT_RATE=1.0)
    reports = [rig.collect(steps) for steps in (3, 12, 27)]
    rows = np.concatenate([report.experience for report in reports])
    assert sorted(map(tuple, rows["observations"]["vector"])) == [
        (index, count) for index in (3, 4, 5) for count in range(14)
    ]
    for row in rows:
        start, end = (int(row[name]["vector"][1]) for name in ("observations", "last_observations"))
        assert end == min(start + 3, start // 7 * 7 + 7)
        assert row["next_observations"]["vector"][1] == start + 1
        assert row["rewards"].sum() == sum(range(start + 1, end + 1))
    assert [episode.steps for report in reports for episode in report.episodes] == [7] * 6


def test_seed_0_gives_each_agent_each_replacement_and_each_resume_its_own_episodes():
    plan, firsts = make_plan({"ENV": "Pendulum-v1", "NUM_AGENTS": 2, "RANDOM_SEED": 0}), []
    for launch, name, replacements in [(1, "agent 0", 0), (1, "agent 1", 0), (1, "agent 0", 1), (2, "agent 0", 0)] * 2:
        agent = RunWorkers(plan, Preprocessing(), launch)._maker(name, replacements)()
        firsts.append(finish(agent.run(Collect(1, warm_up=True), None)).statistics.reward_span.lowest)
    assert len(set(firsts)) == 4 and firsts[:4] == firsts[4:]


def test_the_stored_action_is_the_clipped_one_that_was_executed():
    rig = Rig(raw_rollouts, ENV="simulators:Scripted", NOISE_SCALE=3.0)
    stored = rig.collect(50).experience.actions[:, 0]
    assert np.abs(stored).max() == 1
    np.testing.assert_array_equal(stored, rig.agent._simulators.envs[0].env.actions)


@pytest.mark.parametrize(
    ("episodes", "progress", "share"), [(0, 0, 1), (1, 0, 0.5), (100, 0, 0.25), (0, 1, 0.2), (1, 0.5, 0.3)]
)
def test_noise_has_a_scale_for_each_episode_and_falls_with_episodes_and_the_budget(episodes, progress, share):
    rig = Rig(ENV="simulators:Tracking", ENVS_PER_AGENT=200, NOISE_SCALE=0.1, NOISE_SPREAD=2.0, NOISE_DECAY=0.5)
    network, left = rig.learner.acting_network(), noise_share(rig.settings, episodes, progress)
    assert left == pytest.approx(share)
    noise = Noise(dataclasses.replace(rig.settings, NOISE_CORRELATION=0), 0, rig.task.actions, np.random.default_rng(0))
    noise.reset(np.arange(200))
    actions = [
        noise.act(np.zeros((200, 1)), rig.task.observer.blank(200), network, Collect(1, False, noise_share=left))
        for _ in range(2000)
    ]
    scales = np.quantile(np.std(actions, axis=0), (0, 0.5, 1))
    assert scales == pytest.approx(share * np.array([0.05, 0.1, 0.2]), rel=0.1)


class Paying(Tracking):
    """Pays `rewards(step)`, in episodes of 400 steps that end as `terminates` says."""

    def __init__(self, rewards, terminates):
        super().__init__(length=400)
        self.rewards, self.terminates, self.steps_so_far = rewards, terminates, 0

    def step(self, action):
        observation, _, _, is_over, info = super().step(action)
        self.steps_so_far += 1
        return observation, self.rewards(self.steps_so_far), is_over and self.terminates, is_over, info


@pytest.mark.parametrize(
    ("rewards", "terminates", "given", "has_bursts"),
    [
        (lambda step: 0.0, False, {}, True),
        (lambda step: 7.0 + (step < 100), False, {}, True),  # a sparse reward with an offset
        (lambda step: -1.0, True, {}, True),  # a cost for each step until a goal
        (lambda step: 1.0, True, {}, False),  # a reward for staying alive
        (lambda step: float(step > 100), False, {}, False),  # the goal is reached, and held
        (lambda step: -float(step), False, {}, False),  # ever lower, but informative
        (lambda step: 0.0, False, {"NOISE_BURSTS": False}, False),
        (lambda step: 0.0, False, {"ALGO": "TD3"}, False),
    ],
)
def test_actions_are_held_in_every_other_episode_while_the_reward_stays_at_its_lowest(
    rewards, terminates, given, has_bursts
):
    rig = Rig(raw_rollouts, ENV=lambda: Paying(rewards, terminates), NOISE_SCALE=0.05, **given)
    actions = rig.collect(4 * 400).experience.actions.reshape(4, 400)
    is_held = np.diff(actions) == 0
    assert not is_held[2].any() and not is_held[3, :50].any()
    assert (0.4 < is_held[3].mean() < 0.8) if has_bursts else not is_held[3].any()


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ((0, "step", 14, "observation"), "agent 0, step 14 (step 4 of its episode): observation[0] (feature 0) is nan"),
        ((0, "step", 14, "reward"), "agent 0, step 14 (step 4 of its episode): the reward is inf"),
        ((0, "reset", 2, "observation"), "agent 0, step 10 (step 0 of its episode): observation[0]"),
    ],
)
def test_a_non_finite_number_is_dropped_and_named(fault, words):
    report = Rig(ENV="simulators:faulty", ENV_KWARGS={"faults": [fault]}).collect(40, warm_up=True)
    assert len(report.warnings) == 1 and words in report.warnings[0]
    assert np.isfinite(structured_to_unstructured(report.experience)).all()
    seen = report.statistics
    assert np.isfinite([seen.reward_span.width, seen.return_span.width, *seen.observations["vector"].mean]).all()
    assert seen.observations["vector"].count == 39


def test_a_simulator_that_gives_nothing_finite_is_an_error():
    rig = Rig(ENV="simulators:Scripted", ENV_KWARGS={"reward": np.nan})
    assert not len(rig.collect(200).experience)
    with pytest.raises(FloatingPointError, match="in a row"):
        rig.collect(200)


def test_clipped_rewards_are_learnt_from_and_raw_returns_are_logged():
    report = Rig(
        raw_rollouts, **quick("PPO", ENV="simulators:Constant", ENV_KWARGS={"gain": 5}, REWARD_CLIP=1.0)
    ).collect(10)
    assert report.experience.rewards.max() == 1 and report.episodes[0].total_reward == 50


def test_episodes_score_the_same_side_by_side_as_alone():
    rig = Rig(**quick("PPO", RECURRENT=True)).shake()
    network = rig.learner.policy_network()
    evaluator = Evaluator(source_of("simulators:Tracking"), Preprocessing(), 0)

    def returns(*seeds):
        return [
            episode.total_reward
            for episode in finish(evaluator.run(Evaluate(seeds, rig.task.action_space), network)).episodes
        ]

    assert returns(1, 2, 3) == pytest.approx(returns(1) + returns(2) + returns(3), rel=1e-5)


def test_an_episode_that_does_not_claim_success_counts_as_a_failure():
    assert summarise([Episode(info={"is_success": 1}), Episode()])["success_rate"] == 0.5


def test_the_steps_before_a_crash_are_reported_and_then_the_crash():
    rig = Rig(ENV="simulators:faulty", ENV_KWARGS={"faults": [(0, "step", 14, "raise")]})
    report = rig.collect(40, warm_up=True)
    assert report.steps == len(report.experience) == 13
    with pytest.raises(ValueError, match="gearbox"):
        rig.collect(40, warm_up=True)


def test_a_job_that_ends_within_a_row_leaves_the_other_episodes_where_they_are():
    rig = Rig(raw_rollouts, ENV="simulators:Counting", ENVS_PER_AGENT=3, MAX_EP_LENGTH=4)
    reports = [rig.collect(steps, warm_up=True) for steps in (4, 2, 7, 12)]
    assert [report.steps for report in reports] == [4, 2, 7, 12]
    assert [episode.steps for report in reports for episode in report.episodes] == [4] * 5
    assert sum(report.experience.first.sum() for report in reports) == 7
