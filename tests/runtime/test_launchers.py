import os
import signal

import contract
import numpy as np
import pytest

from d4pg.runtime.contract import InlineLauncher
from d4pg.runtime.processes import ProcessLauncher
from d4pg.runtime.supervisor import Lost

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("launcher", [InlineLauncher, ProcessLauncher])
def test_the_contract(launcher):
    contract.check(launcher, separate_processes=launcher is ProcessLauncher)


def test_a_frozen_worker_does_not_block_the_main_process():
    with contract.supervise(ProcessLauncher(), timeout=1) as supervisor:
        contract.do(supervisor, "a", ("echo", 0))
        os.kill(supervisor._slots["a"].link.process.pid, signal.SIGSTOP)
        (event,) = contract.do(supervisor, "a", ("echo", 0), shared=np.zeros(5_000_000))
        assert isinstance(event, Lost)


def test_waiting_for_one_worker_keeps_the_events_of_the_others():
    with contract.supervise(InlineLauncher()) as supervisor:
        supervisor.send("a", ("echo", 1))
        for job in (("echo", 2), ("echo", 3), ("raise", 0)):
            supervisor.send("b", job)
        assert [event.result[0] for event in supervisor.wait_for("b")] == [2, 3]
        assert [event.result[0] for event in supervisor.poll(0)] == [1] and supervisor.restarts_while_waiting == 1
