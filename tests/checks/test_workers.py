import os
import time
from functools import partial

from layerswap.checks.workers import Workers


def test_work_goes_on_after_an_error_and_a_crash_in_a_new_process():
    jobs = [os.getpid, os.getpid, partial(int, "x"), os.getpid, partial(os._exit, 3), partial(abs, -1)]
    with Workers() as workers:
        found = list(workers.run(jobs, count=1, seconds=300, timeout=100))
    assert [outcome.status for outcome in found] == ["done", "done", "failed", "done", "failed", "done"]
    assert found[0].value == found[1].value != found[3].value
    assert found[2].value.startswith("ValueError") and "exit code 3" in found[4].value
    assert found[5] == (5, "done", 1)


def test_a_job_that_hangs_fails_and_those_past_the_budget_are_skipped():
    hang = partial(time.sleep, 1000)
    with Workers() as workers:
        assert [o.status for o in workers.run([hang], count=1, seconds=300, timeout=0.2)] == ["failed"]
        found = sorted(workers.run([hang] * 3, count=2, seconds=0.2, timeout=300))
    assert found == [(at, "skipped", "out of time") for at in range(3)]
