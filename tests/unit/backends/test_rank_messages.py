from latebloom.backends.ray.rank_messages import AGREE_SECONDS, RankMessages
from latebloom.worker.protocol import Failed, Heartbeat, Ready, WorkerDied

OWN = Failed(trial="t", detail="the task's own")
PEER = Failed(trial="t", detail="a collective broke", lost_peer=True)


def kinds(messages):
    return [type(message) for message in messages]


def test_a_group_is_ready_once_every_rank_is():
    group = RankMessages(3)
    assert group.merge([Ready(), Heartbeat(), Ready()], 0) == [Heartbeat()]
    assert group.merge([Ready()], 0) == [Ready()]


def test_ranks_that_all_fail_alike_fail_once_and_stay_a_group():
    group = RankMessages(2)
    for now in (0, 100):
        assert group.merge([OWN], now) == []
        assert group.merge([OWN], now + 1) == [OWN]
    assert group.merge([], 1000) == [] and not group.died


def test_a_failure_of_one_rank_is_the_trials_and_ends_the_group_when_no_other_follows():
    group = RankMessages(2)
    assert group.merge([OWN], 10) == group.merge([], 10 + AGREE_SECONDS - 0.1) == []
    failure, died = group.merge([], group.deadline)
    assert failure == OWN and isinstance(died, WorkerDied)
    assert group.merge([Heartbeat(), OWN], 100) == []


def test_a_broken_collective_is_never_charged_to_the_trial():
    assert kinds(RankMessages(2).merge([PEER, PEER], 0)) == [WorkerDied]
    assert RankMessages(2).merge([PEER, OWN], 0)[0] == OWN


def test_an_error_that_follows_from_a_dead_rank_is_not_charged_to_the_trial():
    group = RankMessages(2)
    assert group.merge([OWN], 0) == []
    assert group.merge([WorkerDied("killed"), Heartbeat()], 1) == [WorkerDied("killed")]
    assert group.merge([], 100) == []


def test_running_out_of_memory_ends_the_group_even_on_every_rank():
    full = Failed(trial="t", detail="out of memory", out_of_memory=True)
    assert kinds(RankMessages(2).merge([full, full], 0)) == [Failed, WorkerDied]
