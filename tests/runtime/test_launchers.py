import os
import signal

import contract
import numpy as np
import pytest

from d4pg.errors import PartFailed, RunFailed
from d4pg.runtime.contract import InlineLauncher
from d4pg.runtime.processes import ProcessLauncher
from d4pg.runtime.supervisor import Lost, Supervisor

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("launcher", [InlineLauncher, ProcessLauncher])
def test_the_contract(launcher):
    contract.check(launcher, separate_processes=launcher is ProcessLauncher)


def test_a_frozen_worker_does_not_block_the_main_process():
    with contract.supervise(ProcessLauncher(), timeout=1) as supervisor:
        contract.do(supervisor, "a", ("echo", 0))
        os.kill(supervisor._workers["a"].link.process.pid, signal.SIGSTOP)
        (event,) = contract.do(supervisor, "a", ("echo", 0), shared=np.zeros(5_000_000))
        assert isinstance(event, Lost)


def test_waiting_for_one_worker_keeps_the_events_of_the_others():
    with contract.supervise(InlineLauncher()) as supervisor:
        supervisor.send("a", ("echo", 1))
        for job in (("echo", 2), ("echo", 3), ("raise", 0)):
            supervisor.send("b", job)
        assert [event.result[0] for event in supervisor.wait_for("b")] == [2, 3]
        assert [event.result[0] for event in supervisor.poll(0)] == [1] and supervisor.restarts_while_waiting == 1


class BrokenPart:
    def run(self, job, shared):
        yield
        try:
            return job.explroe()
        except AttributeError as error:
            raise PartFailed("EXPLORATION raised an exception:") from error

    def close(self):
        pass


def test_a_broken_part_ends_the_work_at_once_with_one_traceback(capsys):
    supervisor = Supervisor(InlineLauncher(), {"a": lambda replacements: BrokenPart}, 60)
    with supervisor, pytest.raises(PartFailed, match=r"(?s)^EXPLORATION raised.*job\.explroe\(\)") as failure:
        contract.do(supervisor, "a", 0)
    assert str(failure.value).count("Traceback") == 1 and not capsys.readouterr().err


def test_jobs_are_spread_and_their_results_come_in_order():
    with contract.supervise(InlineLauncher()) as supervisor:
        results = supervisor.run_jobs([("echo", number) for number in range(7)], shared="policy")
        assert results == [(number, "policy", 0) for number in range(7)]
        jobs = [("echo", 0), ("raise", 1), ("echo", 2), ("echo", 3)]
        assert supervisor.run_jobs(jobs, names=["a"], may_crash=True) == [(0, None, 0), None, None, None]
        with pytest.raises(RunFailed, match="3 times"):
            supervisor.run_jobs(jobs, names=["b"])
