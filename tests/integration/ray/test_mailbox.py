import pytest

from latebloom.worker.protocol import Advance, CheckpointsDamaged, Ready, WorkerDied

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]


def test_commands_and_messages_keep_their_order_though_no_sender_waits():
    import ray

    from latebloom.backends.ray.mailbox import start_mailbox

    mailbox = start_mailbox(2)
    # Every tenth is large enough to go by the object store, and so could be overtaken.
    sent = [CheckpointsDamaged(trial=str(n), names=["x" * (200_000 if n % 10 == 0 else 1)]) for n in range(200)]
    last_message = last_command = None
    for number, message in enumerate([*sent, Ready()]):
        last_message = mailbox.put_message.remote(message, last_message)
        last_command = mailbox.put_command.remote(Advance(number), last_command)
    assert ray.get(mailbox.take_messages.remote(200), timeout=100) == [*sent, Ready()]
    ray.get(last_command, timeout=100)
    for rank in (0, 1):
        assert ray.get(mailbox.take_commands.remote(rank), timeout=100) == [Advance(n) for n in range(201)]
    ray.kill(mailbox)


@pytest.mark.faults
def test_a_group_whose_mailbox_dies_says_so_and_frees_its_resources():
    import ray

    from latebloom.backends.ray.group import WorkerGroup
    from latebloom.backends.ray.worker_spec import WorkerSpec
    from latebloom.config.sweep import Resources
    from latebloom.worker.replies import wait_for_reply
    from latebloom.worker.task_loading import locate_task
    from support.commands import wait_for
    from support.tasks import Line

    group = WorkerGroup(WorkerSpec(locate_task(Line, {}, None), Resources(workers=2)))
    wait_for_reply(group, Ready, 200)
    ray.kill(group._mailbox)
    assert [type(message) for message in wait_for(lambda: group.receive(1))] == [WorkerDied]
    group.close()
    wait_for(lambda: ray.available_resources().get("CPU") == 2, 60)
