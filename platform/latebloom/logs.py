"""latebloom logs to the standard `logging` logger of its name. `--verbose` shows that log on standard error."""

import logging

_logger = logging.getLogger("latebloom")
_HANDLER_NAME = "latebloom.verbose"


def enable_verbose() -> None:
    """For the command and the processes that it starts. A program sets the logger's level and handlers itself."""
    _logger.setLevel(logging.DEBUG)
    if any(handler.name == _HANDLER_NAME for handler in _logger.handlers):
        return
    handler = logging.StreamHandler()
    handler.name = _HANDLER_NAME
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    _logger.addHandler(handler)
    _logger.propagate = False  # A task may give the root logger a handler, which would repeat each line.


def is_verbose() -> bool:
    """Whether debug messages are wanted. Ray Tune and Ray Train then keep their own output too."""
    return _logger.isEnabledFor(logging.DEBUG)
