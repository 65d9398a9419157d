"""Workers that have stopped answering, and are waited for."""

import time
from collections import defaultdict
from typing import NamedTuple

from teamster.display.text import a_few
from teamster.model.units import format_time
from teamster.protocol.link import Reachability
from teamster.scheduler.interfaces import Engine
from teamster.scheduler.workers import ConnectedJob, WorkerState

RECONNECTING = 3.0
"""For so long after its connection has ended, a worker is expected back, or its job to end. Nothing is said yet."""


class _Absence(NamedTuple):
    noticed: float
    last_heard: float
    """By the wall clock, for the user."""


class SilentWorkers:
    """Owns the list of those workers. It keeps their fleets and the engine informed. On the scheduler's thread.

    The engine decides when one of them is lost.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._absent: dict[WorkerState, _Absence] = {}
        self._unreachable: dict[ConnectedJob, str | None] = {}
        """The jobs that their fleet has been told of, each with the node that is to blame if there is one."""

    def changed(self, worker: WorkerState, reachability: Reachability, now: float) -> None:
        worker.reachability = reachability
        if reachability.is_normal:
            self._absent.pop(worker, None)
            self._engine.set_suspended(worker.address, False)
        else:
            worker.quiet_since = now - reachability.quiet
            self._absent.setdefault(worker, _Absence(now, time.time() - reachability.quiet))
            worker.connected.fleet.hurry()
        self.review(now)

    def forget(self, worker: WorkerState) -> None:
        """The worker is lost. What becomes of its job is the fleet's business from here on."""
        self._absent.pop(worker, None)
        self._unreachable.pop(worker.connected, None)

    def review(self, now: float) -> None:
        unreachable: dict[ConnectedJob, str | None] = {}
        for worker, absence in self._absent.items():
            connected, reachability = worker.connected, worker.reachability
            self._engine.set_suspended(worker.address, connected.job.is_suspended)
            if reachability.connected or connected.job.is_suspended:
                continue
            if reachability.silent:
                unreachable[connected] = worker.node
            elif now - absence.noticed > RECONNECTING:
                unreachable.setdefault(connected, None)
            else:
                connected.fleet.hurry()
        for connected in self._unreachable.keys() - unreachable.keys():
            connected.fleet.set_unreachable(connected.job, False)
        for connected, node in unreachable.items() - self._unreachable.items():
            connected.fleet.set_unreachable(connected.job, True, node)
        self._unreachable = unreachable

    def warnings(self, now: float) -> list[str]:
        """One sentence for all workers in the same state, since a cut to the driver's host silences them all."""
        alike: defaultdict[str, list[WorkerState]] = defaultdict(list)
        for worker, absence in self._absent.items():
            if worker.reachability.silent or now - absence.noticed > RECONNECTING:
                alike[_prospect(worker)].append(worker)
        texts = []
        for prospect, workers in alike.items():
            places = list(dict.fromkeys(f"{worker.connected.job.id} on {worker.node}" for worker in workers))
            subject = f"job {places[0]} has" if len(places) == 1 else f"jobs {a_few(places)} have"
            since = time.localtime(min(self._absent[worker].last_heard for worker in workers))
            texts.append(f"{subject} been silent since {time.strftime('%H:%M:%S', since)}: {prospect}")
        return texts


def _prospect(worker: WorkerState) -> str:
    """In words that fit one job or several."""
    if worker.connected.job.is_suspended:
        return "suspended by the batch system. Tasks go on when it is resumed"
    if worker.reachability.connected:
        cause = "perhaps frozen, overloaded or cut off"
    else:
        cause = "the connection is lost, perhaps to a failed node or network"
    timeout = format_time(worker.reachability.reconnect_timeout)
    return (
        f"{cause}. Tasks go on if an answer comes within {timeout}, and otherwise run again once it is certain that "
        "they have stopped"
    )
