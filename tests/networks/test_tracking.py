import numpy as np
import pytest
from gymnasium import spaces
from policies import task_of

from d4pg.networks.builder import Builder


@pytest.mark.slow
def test_a_tracking_actor_rests_only_at_zero_error_whatever_its_weights():
    task, rng = (
        task_of(None, spaces.Box(0, 1, (2,)), tracking=((0, 2), (1, 2)), memory=(0, 0.5)),
        np.random.default_rng(0),
    )
    assert task.observer.shapes(task.observer.for_actor) == {
        "vector": (3,), "last_action": (2,), "errors": (2,), "memory": (10,)
    }  # fmt: skip
    actor = Builder(rng, 0.003, orthogonal=False).actor(task, [8], 17, "relu")
    features = np.float32(rng.standard_normal((50, 17)))
    assert not actor(features).numpy().any()  # untrained, it leaves the actuators where they stand
    for variable in actor.variables:
        variable.assign(np.float32(rng.standard_normal(variable.shape)))
    graph = actor.to_graph()
    assert graph(features) == pytest.approx(actor(features).numpy(), abs=1e-4)
    features[:, 7:] = 0  # a steady state
    assert np.abs(graph(features)).max(1).min() > 1e-3
    features[:, 5:] = 0  # on the set-point
    assert not graph(features).any()
