"""The Ray actor through which a group's owner and its ranks exchange commands and messages.

Train passes on one report per poll, 2 s apart, and a stop never reaches a nested trainer, so neither goes by Train.
"""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from latebloom.worker.protocol import Command, Heartbeat, Message, UrgentMessage


@dataclass(frozen=True)
class GroupPlaced(Heartbeat):
    """Names the group's placement group, so that it can be freed if Train cannot do so."""

    placement_group: Any


class Mailbox:
    """Each `put` takes the result of the caller's previous one as `after`, and ignores it.

    An async actor may run calls in any order, but Ray starts none before its arguments are ready.
    """

    def __init__(self, ranks: int) -> None:
        self._commands: list[asyncio.Queue[Command | None]] = [asyncio.Queue() for _ in range(ranks)]
        self._messages: list[Message] = []
        self._urgent = asyncio.Event()

    async def put_command(self, command: Command | None, after: None = None) -> None:
        """For every rank. None dismisses them."""
        for queue in self._commands:
            queue.put_nowait(command)

    async def take_commands(self, rank: int) -> list[Command | None]:
        """Waits until there is at least one."""
        queue = self._commands[rank]
        commands = [await queue.get()]
        while not queue.empty():
            commands.append(queue.get_nowait())
        return commands

    async def put_message(self, message: Message, after: None = None) -> None:
        self._messages.append(message)
        if isinstance(message, UrgentMessage):
            self._urgent.set()

    async def take_messages(self, seconds: float) -> list[Message]:
        """All messages so far, once there is an urgent one, and after `seconds` at the latest."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._urgent.wait(), seconds)
        messages, self._messages = self._messages, []
        self._urgent.clear()
        return messages


def start_mailbox(ranks: int) -> Any:
    """On the caller's node. Ray ends it if the caller dies, and the ranks then leave."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    # Each rank always has a call waiting, and may have a message on its way.
    options = {"num_cpus": 0, "scheduling_strategy": here, "max_concurrency": 2 * ranks + 8}
    actor_class: Any = ray.remote(Mailbox)
    return actor_class.options(**options).remote(ranks)
