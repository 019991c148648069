"""The Tune actor that holds a worker. This is the first module that its process loads."""

from dataclasses import dataclass
from typing import Any

from latebloom.worker.library_imports import collector_paused

with collector_paused():
    import ray
    from ray import tune

    from latebloom.backends.ray.failures import leave_quietly
    from latebloom.backends.ray.placement import start_worker
    from latebloom.worker.protocol import Command, Message


@dataclass
class Delivery:
    """Opaque to Tune, and emptied on arrival so that Tune keeps no copy."""

    messages: list[Message]
    actor: Any = None  # in the first


class WorkerActor(tune.Trainable):
    def setup(self, config: dict[str, Any]) -> None:
        self._worker = start_worker(config["spec"])
        self._wait_seconds = 0.0

    def send(self, commands: list[Command], wait_seconds: float) -> None:
        self._wait_seconds = wait_seconds
        for command in commands:
            self._worker.send(command)

    def step(self) -> dict[str, Any]:
        actor = ray.get_runtime_context().current_actor if self.iteration == 0 else None
        return {"delivery": Delivery(self._worker.receive(self._wait_seconds), actor)}

    def cleanup(self) -> None:
        leave_quietly()
        self._worker.close()
