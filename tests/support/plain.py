"""Functions for tests to run as plain Dask tasks, and a look at where things are."""

import os

from support.tasks import mark, meet


def pool(*ignored):
    from distributed import get_worker

    return next(name for name in get_worker().state.total_resources if name.startswith("pool-")).removeprefix("pool-")


def resources_of_task(*ignored):
    from distributed import get_worker

    worker = get_worker()
    return worker.state.tasks[worker.get_current_task()].resource_restrictions


def job(*ignored):
    return os.environ["TEAMSTER_JOB_ID"]


def job_after_meeting(folder, count, *ignored):
    """Returns only once `count` workers have run such a task."""
    return meet(folder, count, job())


def counted(log, value):
    mark(log, value)
    return value


def holders(client, futures):
    return {address for addresses in client.who_has(futures).values() for address in addresses}
