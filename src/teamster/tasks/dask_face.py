"""What `distributed.Client` looks for in a cluster."""

from teamster.tasks.driver import Driver


class DaskFace:
    _driver: Driver
