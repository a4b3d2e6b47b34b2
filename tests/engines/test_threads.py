import threading
import time

import pytest

from pcaqs_airflow.engines.threads import ThreadEngine


def test_results_come_in_order_and_work_stays_just_ahead():
    started = []

    def work(item):
        started.append(item)
        time.sleep(0.002 * (item % 3))
        return item

    for done in ThreadEngine(3).map(work, [range(20), [], range(20, 50)], "test"):
        assert done in started
        assert len(started) <= done + 6
    assert sorted(started) == list(range(50))


def test_one_shard_uses_several_workers():
    both_running = threading.Barrier(2, timeout=30)
    results = ThreadEngine(2).map(lambda _: both_running.wait(), [range(2)], "test")
    assert sorted(results) == [0, 1]


def test_a_failure_stops_the_work_and_leaves_no_thread():
    started = []
    with pytest.raises(ZeroDivisionError):
        list(
            ThreadEngine(2).map(lambda item: started.append(item) or 1 / item, [range(99)], "test")
        )
    assert len(started) < 10
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("pcaqs")]
