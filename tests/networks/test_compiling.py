import gc
import weakref

import numpy as np
import pytest
import tensorflow as tf
from helpers import Rig, quick

from d4pg.networks import compiling

pytestmark = pytest.mark.xla


class Counter:
    def __init__(self, start, stride):
        self.total, self.stride, self.graphs = tf.Variable(start), stride, []
        self.add = compiling.compiled(self._add, Rig(**quick()).task)

    def _add(self, times):
        self.graphs.append(weakref.ref(tf.compat.v1.get_default_graph()))

        def once(index):
            self.total.assign(self.total + self.stride + tf.nn.relu(0 * self.total))
            return (index + 1,)

        tf.while_loop(lambda index: index < times, once, (0,))
        return self.total + 0

    def __call__(self, times):
        return self.add(np.array(times, np.int32)).numpy().tolist()


def test_a_like_function_takes_over_the_compiled_code_and_keeps_its_own_variables():
    first, second = Counter(0.0, 1.0), Counter(100.0, 1.0)
    assert [first(2), second(3), first(1), second(1)] == [2, 103, 3, 104]
    (kept,), (dropped,) = first.graphs, second.graphs
    del first, second
    gc.collect()
    assert kept() is not None and dropped() is None


@pytest.mark.parametrize(("start", "stride", "expected"), [(0.0, 5.0, 10), ([0.0, 1.0], 1.0, [2, 3])])
def test_another_constant_or_shape_is_compiled_afresh(start, stride, expected):
    assert [Counter(0.0, 1.0)(2), Counter(start, stride)(2)] == [2, expected]


def test_each_shape_of_argument_is_traced_once():
    traced = []
    total = compiling.compiled(lambda x: traced.append(x.shape[0]) or tf.reduce_sum(x), Rig(**quick()).task)
    assert [float(total(np.ones(size, np.float32))) for size in (2, 3, 2, 3)] == [2, 3, 2, 3] and traced == [2, 3]
