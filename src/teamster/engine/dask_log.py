"""Keeps Dask's log off the user's terminal."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_set_aside: list[logging.Handler] = []


class _RunLog(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported where it matters, not once for each line of Dask's."""


@contextmanager
def logging_to(file: Path) -> Iterator[None]:
    """While any cluster is open, what Dask would print goes to the clusters' run folders."""
    logger = logging.getLogger("distributed")
    handler = _RunLog(file, delay=True)
    handler.setFormatter(logging.Formatter("%(asctime)s %(name)s %(levelname)s %(message)s"))
    for printing in [h for h in logger.handlers if type(h) is logging.StreamHandler]:
        logger.removeHandler(printing)
        _set_aside.append(printing)
    logger.addHandler(handler)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        handler.close()
        if not any(isinstance(other, _RunLog) for other in logger.handlers):
            while _set_aside:
                logger.addHandler(_set_aside.pop())
