"""What every launcher must do. Ray's test runs this file as a script, inside its cluster."""

import functools
import sys

import numpy as np
import pytest
from helpers import wait_for
from simulators import Errand

from d4pg import Refusal, RunFailed
from d4pg.runtime.supervisor import Finished, Lost, Supervisor


def supervise(launcher, timeout=60):
    recipes = dict.fromkeys("ab", lambda replacements: functools.partial(Errand, replacements))
    return Supervisor(launcher, recipes, timeout, most_faults=3)


def do(supervisor, name, *jobs, shared=None):
    events = []
    wait_for(lambda: events.extend(supervisor.poll(0.01)) or supervisor.has_room(name))
    for job in jobs:
        supervisor.send(name, job, shared)
    wait_for(lambda: events.extend(supervisor.poll(0.01)) or len(events) == len(jobs) or Lost in map(type, events))
    return events


def jobs_are_done_in_order_with_what_is_shared(supervisor):
    first, second = {"version": 1}, {"version": 2}
    events = do(supervisor, "a", ("echo", 1), ("echo", 2), shared=first) + do(
        supervisor, "a", ("echo", 3), shared=second
    )
    assert [event.result[:2] for event in events] == [(1, first), (2, first), (3, second)]


def large_messages_cross_in_both_directions(supervisor):
    large = np.arange(2_000_000)
    for event in do(supervisor, "a", ("echo", large), ("echo", large), shared=large + 1):
        assert (event.result[0] == large).all() and (event.result[1] == large + 1).all()


def a_faulty_worker_is_replaced_while_the_other_goes_on(supervisor, fault="raise"):
    before, other = (do(supervisor, name, ("echo", 0))[0].result[2] for name in "ab")
    assert do(supervisor, "a", (fault, 0), ("echo", 1)) == [Lost("a", [(fault, 0), ("echo", 1)])]
    assert do(supervisor, "a", ("echo", 2), shared=[5])[0].result == (2, [5], before + 1)
    assert do(supervisor, "b", ("echo", 3))[0].result[2] == other
    supervisor.mark_healthy("a")


def a_recurring_fault_ends_the_work_with_its_traceback(supervisor):
    do(supervisor, "b", ("exit", 0))
    do(supervisor, "b", ("raise", 0))
    with pytest.raises(RunFailed, match=r"(?s)3 times.*simulators\.py.*the gearbox broke"):
        do(supervisor, "b", ("raise", 0))


def check(make_launcher, separate_processes):
    with supervise(make_launcher()) as supervisor:
        jobs_are_done_in_order_with_what_is_shared(supervisor)
        large_messages_cross_in_both_directions(supervisor)
        for fault in ("raise", "kill") if separate_processes else ("raise",):
            a_faulty_worker_is_replaced_while_the_other_goes_on(supervisor, fault)
        a_recurring_fault_ends_the_work_with_its_traceback(supervisor)
    launcher, timeout = make_launcher(), 2 if separate_processes else 0.3
    with supervise(launcher, timeout) as supervisor:
        pauses = int((timeout + launcher.heartbeat_seconds) / 0.2) + 2  # together longer than any silence may be
        assert isinstance(do(supervisor, "a", ("crawl", pauses))[0], Finished), "slow is not hung"
        if separate_processes:
            a_faulty_worker_is_replaced_while_the_other_goes_on(supervisor, "hang")
        with pytest.raises(Refusal, match="no good"):
            do(supervisor, "a", ("refuse", 0))


if __name__ == "__main__":
    from helpers import TESTS

    from d4pg.runtime.cluster import RayLauncher

    check(lambda: RayLauncher(sys.argv[1], TESTS), separate_processes=True)
    print("kept")
