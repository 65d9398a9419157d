"""Has a slot log at its driver's levels."""

import logging

_OF_THE_ENGINE = ("asyncio", "bokeh", "dask", "distributed", "teamster", "tornado")
"""Teamster and Dask set these for the driver's own work."""


def current() -> dict[str, int]:
    """The level of each logger that has one, by name. The root's name is empty."""
    levels = {"": logging.root.level}
    for name, logger in logging.root.manager.loggerDict.copy().items():
        # One of a library's own class must be made by that library, so a slot cannot set it before the import.
        if type(logger) is logging.Logger and logger.level and name.partition(".")[0] not in _OF_THE_ENGINE:
            levels[name] = logger.level
    return levels


def follow(before: dict[str, int], now: dict[str, int]) -> None:
    """In a slot: apply only what the driver has changed, so that the levels that an initializer has set stay."""
    for name in before.keys() | now.keys():
        if before.get(name) != now.get(name):
            logging.getLogger(name).setLevel(now.get(name, logging.NOTSET))
    # A handler on the root would make a task's own `basicConfig` do nothing. This one writes to standard error, and is
    # used only while there is no other.
    if logging.lastResort:
        logging.lastResort.setLevel(logging.NOTSET)
        logging.lastResort.setFormatter(logging.Formatter(logging.BASIC_FORMAT))
