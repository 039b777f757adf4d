from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import Rig, raw_rollouts
from hypothesis import given
from hypothesis import strategies as st

from d4pg.algorithms.algorithm import UpdateSchedule
from d4pg.files import Archive, write_archive
from d4pg.replay import frames
from d4pg.replay.buffer import Layout, Replay
from d4pg.replay.frames import FrameAdder
from d4pg.replay.transitions import NStepAdder
from d4pg.training.collection import Limiter


@given(st.lists(st.integers(0, 12), max_size=8), st.integers(1, 9))
def test_a_ring_holds_the_newest_rows(sizes, capacity):
    store, count = frames.Ring(capacity, int), 0
    for size in sizes:
        where = store.add(np.arange(count, count + size))
        count += size
        assert store.rows[where].tolist() == list(range(count - len(where), count))
    assert sorted(store.rows[: len(store)]) == list(range(max(0, count - capacity), count))


@pytest.mark.parametrize("filled", [0, 13, 45])
def test_a_snapshot_is_unchanged_by_what_is_added_while_it_is_written(filled, monkeypatch):
    monkeypatch.setattr(frames, "_CHUNK_BYTES", 32)
    store, restored = frames.Ring(30, int), frames.Ring(30, int)
    store.add(np.arange(filled) + 1)
    expected = store.rows.copy()
    chunks = store.snapshot("rows")

    def disturbed():
        for chunk in chunks:
            store.add(np.full(11, -1))
            yield chunk

    write_archive(Path("a.npz"), {"format": "test", "format_version": 1}, disturbed())
    restored.restore(Archive(Path("a.npz"), "test", 1), "rows")
    assert restored.added == filled
    assert restored.rows.tolist() == expected.tolist()


def test_alpha_beta_and_epsilon():
    rig = Rig(ENV="simulators:Tracking", N_STEP_RETURNS=1)
    replay = Replay(rig.algorithm.replay_layout(rig.settings, rig.task, {}), 10, alpha=0.5, epsilon=1)
    replay.add(0, rig.collect(2, warm_up=True).experience)
    replay.prioritise(np.arange(2), np.array([0, 8], np.float32))  # priorities 1 and 3
    indices, weights = replay.sample(2, 4, beta=1, rng=np.random.default_rng(0))
    assert indices.tolist() == [[0, 1, 1, 1]] * 2
    np.testing.assert_allclose(weights, [[2, 2 / 3, 2 / 3, 2 / 3]] * 2, rtol=1e-6)
    replay.add(0, rig.collect(1, warm_up=True).experience)  # it enters at the highest, 3
    assert np.bincount(replay.sample(1, 7, 1, np.random.default_rng(0))[0][0]).tolist() == [1, 3, 3]


@pytest.mark.parametrize("env", ["Pictured", "TwoSenses"])
def test_frames_are_stored_once_and_come_back_as_the_same_stacks(env):
    rig = Rig(raw_rollouts, ENV=f"simulators:{env}", FRAME_STACK=3, ENVS_PER_AGENT=2)
    replay = Replay(rig.algorithm.replay_layout(rig.settings, rig.task, {}), 1000)
    plain, framed = NStepAdder(5), [FrameAdder(NStepAdder(5), rig.task) for _ in range(2)]
    expected, where, frames = [], [], 0
    for steps in (6, 2, 14, 18):
        rollout = rig.collect(steps, warm_up=True).experience
        rows = plain(rollout)
        for agent, pack in enumerate(framed):  # two agents' reports, interleaved
            experience = pack(rollout)
            frames += len(experience.frames)
            where.append(replay.add(agent, experience))
            expected.append(rows)
    batch = replay.rows(np.concatenate(where))
    assert frames == 2 * (40 + 4)  # one for each step, and one for each episode
    assert replay.kept(batch["observations"]).all()
    for name in ("observations", "next_observations", "last_observations"):
        for field in rig.task.observer.dtype.names:
            np.testing.assert_array_equal(
                replay.unpack(batch[name])[field], np.concatenate(expected)[name][field], strict=True
            )


def test_a_transition_whose_frames_are_overwritten_is_marked():
    rig = Rig(ENV="simulators:Pictured", ENV_KWARGS={"length": 1}, REPLAY_MEM_SIZE=2000)
    rig.feed(2000, warm_up=True)  # 4000 frames, with room for 3200
    replay = rig.learner.replay
    assert replay.kept(replay.rows(np.arange(2000))["observations"]).tolist() == [False] * 400 + [True] * 1600


@pytest.mark.parametrize(("frame", "needed"), [(None, 45_000), (np.dtype((np.uint8, 10)), 56_000)])
def test_the_memory_of_a_replay(frame, needed):
    layout = Layout(np.dtype([("row", np.float32, 10)]), frame)  # 40 bytes, and 5 in the sum-tree
    assert layout.bytes_for(1000) == needed
    assert (layout.steps_within(needed), layout.steps_within(needed - 1)) == (1000, 999)


def test_the_limiter_holds_agents_and_learner_together():
    limiter = Limiter(UpdateSchedule(steps_per_update=4, job_steps=8, slack=24, updates_per_call=3, off_policy=True), 0)
    limiter.collected(SimpleNamespace(steps=11, steps_with_resets=11, warm_up=True))
    assert (limiter.updates_due(more_to_come=True), limiter.updates_due(more_to_come=False)) == (0, 2)
    assert limiter.may_collect(12) and not limiter.may_collect(13)
    limiter.collected(SimpleNamespace(steps=20, steps_with_resets=25, warm_up=False))
    assert limiter.updates_due(more_to_come=True) == 3
    limiter.updated(3)
    assert limiter.steps_ahead == 19
