"""One start of a user's code, as its session sees it: on a thread, or as a tree of processes."""

from dataclasses import dataclass
from typing import Any, Protocol

from latebloom.worker.protocol import Failed


@dataclass(frozen=True)
class Ended:
    """The last message of a run."""

    failed: Failed | None = None
    returned: dict[str, float] | None = None  # by a function


class Run(Protocol):
    def receive(self, seconds: float) -> list[Any]:
        """The messages so far, in the order in which the code made them. Waits that long for the first."""

    def answer(self, message: Any) -> None:
        """To the code that waits."""

    def whereabouts(self) -> str | None:
        """For an error: its last lines of output, or the lines that it is running."""

    def missed(self) -> str:
        """For an error: why the metric may not have come, and the remedy."""

    def stop(self, is_leaving: bool) -> bool:
        """Returns whether it has ended. `is_leaving` says that it is about to by itself."""
