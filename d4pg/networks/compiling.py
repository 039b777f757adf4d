"""Turning a learner's update into a compiled function."""

import contextlib
import copy
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from d4pg.networks import code_cache, startup
from d4pg.policy.task import Task

Trace = Any  # a tf.function's graph for one set of argument shapes: a ConcreteFunction

# XLA never frees what it has compiled, so a script that trains many times would grow without end. A run therefore
# takes over the previous run's code where their graphs match. The key is the function's name and its trace's number.
_previous_traces: dict[tuple[str, int], Trace] = {}


def compiled(function: Callable[..., object], task: Task) -> Callable[..., Any]:
    """`function` as a TensorFlow graph, compiled with XLA where that suits `task` and the device.

    Its arguments must be nests of arrays and None. It is traced once for each set of their shapes.
    """
    jit = startup.suits_xla(convolves=bool(task.observer.cameras))
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": not startup.optimises()})
    traces: dict[tuple, Trace] = {}

    def call(*arguments: object) -> object:
        shapes = tuple(np.shape(array) for array in tf.nest.flatten(arguments))
        if shapes in traces:
            return traces[shapes](*arguments)
        key = (function.__qualname__, len(traces))
        trace = tf.function(function, jit_compile=jit, autograph=False).get_concrete_function(*arguments)
        traces[shapes] = trace
        if not jit:
            return trace(*arguments)
        previous = _previous_traces.get(key)
        if previous is not None and _comparable(previous) == _comparable(trace):
            traces[shapes] = copy.copy(previous)
            traces[shapes].set_external_captures(trace.captured_inputs)  # this run's variables
            return traces[shapes](*arguments)
        with contextlib.nullcontext() if startup.gpu() else code_cache.reused(_identity(trace.graph)):
            result = trace(*arguments)
        _previous_traces[key] = trace
        return result

    return call


def _comparable(trace: Trace) -> list[str]:
    """The trace's graph as text, without the serial numbers that make two traces of one function differ."""
    graph = trace.graph.as_graph_def(add_shapes=True)
    # A loop's body, for one, is named "while_body_1234". Its serial number is replaced by its rank.
    names = [inner.signature.name for inner in graph.library.function]
    serials = sorted({int(serial) for name in names for serial in re.findall(r"_(\d+)$", name)})
    ranks = {str(serial): f"#{rank}" for rank, serial in enumerate(serials)}
    parts = (trace.structured_input_signature, *graph.node, *graph.library.function)
    texts = (re.sub(r"CustomGradient-\d+", "CustomGradient", str(part)) for part in parts)
    return sorted(re.sub(r"(?<=[a-z]_)\d+", lambda found: ranks.get(found[0], found[0]), text) for text in texts)


def _identity(graph: tf.Graph) -> bytes:
    """All that decides which machine code XLA makes of a graph, apart from the processor."""
    threads = tf.config.threading.get_intra_op_parallelism_threads()
    content = graph.as_graph_def().SerializeToString(deterministic=True)
    return content + f"{tf.version.VERSION} {tf.version.GIT_VERSION} {threads}".encode()
