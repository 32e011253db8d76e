"""Tests which rank the watchdog and the straggler detector name."""

from workflow_lib.launch.watchdog import Watchdog
from workflow_lib.training.phase_tracker import RankProgress
from workflow_lib.training.settings import WatchdogSettings
from workflow_lib.training.stragglers import WINDOW_STEPS, StragglerDetector

WAITING, BEHIND = RankProgress(41, 7, "backward"), RankProgress(39, 7, "data")


class Cluster:
    """Feeds a watchdog the heartbeats of two nodes with two ranks each, on a fake clock."""

    def __init__(self):
        self.now = 0
        self.watchdog = Watchdog(WatchdogSettings(step_minutes=1, io_minutes=10), num_nodes=2, clock=lambda: self.now)

    def at(self, now, *nodes):
        """Sends each given node's heartbeat at the time `now`, and returns the watchdog's verdict."""
        self.now = now
        for node, (first, second) in enumerate(nodes):
            self.watchdog.record_heartbeat(node, f"n{node + 1}", {2 * node: first, 2 * node + 1: second}, [])
        return self.watchdog.detect_stall()


def test_the_rank_that_is_behind_is_named_once_its_time_is_up():
    cluster, state = Cluster(), [(WAITING, WAITING), (WAITING, BEHIND)]
    assert [cluster.at(now, *state) for now in (0, 60)] == [None, None]
    assert "Rank 3 on n2 is stuck at step 7, phase 'data'." in cluster.at(61, *state)


def test_no_rank_is_blamed_if_all_wait_at_one_place_as_behind_a_gpu_that_hangs():
    cluster, state = Cluster(), [(WAITING, WAITING)] * 2
    cluster.at(0, *state)
    assert "Every rank is stuck at step 7, phase 'backward'." in cluster.at(61, *state)


def test_in_a_pipeline_the_stage_at_work_is_named_not_those_that_wait_for_it():
    cluster, waiting = Cluster(), RankProgress(9, 7, "pipeline")
    state = [(RankProgress(45, 7, "forward"), RankProgress(44, 7, "pipeline")), (waiting, waiting)]
    cluster.at(0, *state)
    assert "Rank 0 on n1 is stuck at step 7, phase 'forward'." in cluster.at(61, *state)


def test_a_slow_save_and_slow_staging_are_allowed_for():
    cluster, saving = Cluster(), RankProgress(50, 7, "save")
    assert [cluster.at(now, (saving, BEHIND), (BEHIND, BEHIND)) for now in (0, 590)] == [None, None]
    for block in range(5):
        staging, ready = RankProgress(block, 0, "staging"), RankProgress(0, 0, "start")
        assert cluster.at(600 + 590 * block, (ready, ready), (staging, staging)) is None
    assert "Rank 2 on n2 is stuck at step 0, phase 'staging'" in cluster.at(9999, (ready, ready), (staging, staging))


def test_a_node_that_is_silent_or_never_started_is_named():
    cluster = Cluster()
    cluster.at(0, (WAITING, BEHIND), (WAITING, WAITING))
    assert "Rank 2 on n2 is on a node that has gone silent" in cluster.at(99, (WAITING, BEHIND))
    cluster = Cluster()
    cluster.at(0, (WAITING, WAITING))
    assert "Node 1 never started" in cluster.at(99, (WAITING, WAITING))


def test_a_straggler_is_named_once_and_a_rank_with_more_tokens_is_none(caplog):
    detector = StragglerDetector()
    for _ in range(3 * WINDOW_STEPS):
        detector.observe([0, 0, 0.3, 0], forward=[0.1, 0.3, 0.1, 0.1], tokens=[100, 300, 100, 100], step_seconds=1)
    assert [message[:46] for message in caplog.messages] == ["Rank 2 is a straggler: 4.0 times as slow per t"]
