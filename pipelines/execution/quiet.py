"""This module keeps Luigi's log out of the way of our own messages, unless the user has set it up."""

import contextlib
import logging
from collections.abc import Iterator


@contextlib.contextmanager
def quiet_luigi() -> Iterator[None]:
    """With no handler, Python would print each failure's traceback."""
    logger = logging.getLogger("luigi-interface")
    handler = logging.NullHandler()
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
