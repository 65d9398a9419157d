"""What batch systems mean by the reasons that they give for a pending job."""

import re

_FULL = "no node has that much free now; the job starts when others end, and a smaller request may start sooner"
_AHEAD = "other jobs are ahead in the queue; a shorter or smaller request may slip in between them"
_OWN_LIMIT = "your running jobs have reached a limit that the site sets for each user; it starts when one of them ends"
_GROUP_LIMIT = "your account or group has reached a limit that it shares; it starts when some of those jobs end"
_CLOSED = "the queue takes jobs but starts none; wait until it is opened, or give the pool another `queue`"
_NODES = "the nodes that it needs are down, drained or reserved; before maintenance, a shorter `walltime` may still fit"

_MEANINGS = {
    # Slurm
    r"\bPriority\b": _AHEAD,
    r"\bResources\b": _FULL,
    r"\bPartition(?:Down|Inactive)\b": "the partition is closed: " + _CLOSED.replace("the queue", "it", 1),
    r"\b(?:ReqNodeNotAvail|NodeDown)\b|Nodes required for job are DOWN": _NODES,
    r"\b(?:QOS|Assoc)Grp\w*(?<!Run)Min(?:ute)?s\w*": "your account has used up its allowance; ask the site for more",
    r"\b(?:QOS|Assoc)Grp(?!\w*(?<!Run)Min(?:ute)?s)\w+|\b(?:QOS)?Max\w+PerAccount\w*": _GROUP_LIMIT,
    r"\bQOSMax\w+PerUser\w*|\b(?:AssocMaxJobs|QOSJob|QOSResource|Association(?:Job|Resource))Limit\b": _OWN_LIMIT,
    r"\bJobArrayTaskLimit\b": "as many jobs of its array are running as may at once",
    r"\bBeginTime\b": "it may not start before a set time, because of `--begin` or a requeue",
    r"\bDependency\b": "it waits for another job, as the pool's `options` ask",
    r"\bLicenses\b": "a licence that it asks for is in use",
    r"\bReservation\b": "the reservation that it asks for has not begun, or is full",
    r"\bInvalidAccount\b": "the site does not accept its account; check the pool's `account`",
    # Grid Engine
    r"dropped because it is (?:disabled|suspended)": _CLOSED,
    r"dropped because it is (?:full|overloaded)|only offers|offers only": _FULL,
    r"dropped because it is temporarily not available": _NODES,
    r"job dropped because of user limitations|exceeds limit": _OWN_LIMIT,
    # PBS
    r"Insufficient amount of|Not enough free nodes|No available resources on nodes": _FULL,
    r"Queue not started": _CLOSED,
    r"User has reached \w+.* limit|would exceed user|per-user limit": _OWN_LIMIT,
    r"conflict with reservation or top job|would break strict": _AHEAD,
    r"dedicated time": _NODES,
    # LSF
    r"[Jj]ob slot limit reached|requirements? for reserving resource|Not enough (?:job slot|processors|hosts)": _FULL,
    r"[Uu]ser has reached .*limit": _OWN_LIMIT,
    r"queue is inactivated": _CLOSED,
    r"New job is waiting for scheduling": "the scheduler has not looked at it yet",
    # HTCondor
    r"no match found": "no machine both fits the request and is free; `condor_q -better-analyze` tells which it is",
    r"insufficient priority|fair share exceeded": _AHEAD,
}


def meanings_of(reasons: str) -> list[str]:
    """Nothing for a reason that is not known here: the batch system's own words are always shown as well."""
    return list(dict.fromkeys(meaning for pattern, meaning in _MEANINGS.items() if re.search(pattern, reasons)))
