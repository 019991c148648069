"""What a search needs of the place where its workers run."""

from typing import Protocol

from latebloom.search.controller import SearchController


class Backend(Protocol):
    """Its methods are called in this order. A run that has no work to do calls only `close`."""

    def connect(self) -> None:
        """Start or join whatever the workers run on."""

    def preflight(self) -> int:
        """How many workers can run at once. Raises InputError if the search could never run here."""

    def run(self, controller: SearchController) -> None:
        """Keep workers, and carry messages and commands between them and the controller, until it is done."""

    def close(self) -> None:
        """Free everything, also after an exception."""
