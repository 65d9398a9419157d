"""The fleet's delays and thresholds, in seconds unless they are counts."""

FIRST_POLL = 1.0
SLOWEST_POLL = 60.0
POLL_BACKOFF = 1.5
SLOWEST_POLL_WHILE_WATCHING = 5.0
WATCHING = 120.0
"""A job that is starting or ending, or whose submission is in doubt, is watched for so long."""
POLLS_AT_ONCE = 60
POLL_INTERVAL = 5.0
"""The steady rate once those are used up, however much changes."""
REST_PER_POLL_SECOND = 3.0
"""A batch system that is slow to answer is left alone for longer."""
FRESH_LISTING = 10.0
"""Under a site's limit, the user's other jobs are counted no longer than this before a submission."""
SILENT_POLLS = 3
"""So many failed polls in a row are worth telling the user."""

ABSENCES = 3
"""A job has gone once so many good polls in a row have not listed it."""
DOUBT = 10.0
"""The least time for which a submission with no answer is looked for, before it is made again."""
LATE_ARRIVAL = 120.0
"""After that, it may still turn up for so long."""
START_TIMEOUT = 600.0
"""From a job's start to its first worker's connection, unless `[site] start_timeout` says otherwise."""

SUBMISSIONS_AT_ONCE = 10
SUBMISSION_INTERVAL = 1.0
"""The steady rate, once those are used up."""
TOP_UP_INTERVAL = 1.0
"""Between two arrays of one shape, so that growing demand gathers into large ones."""
SHRINK_DELAY = 10.0
"""Pending jobs are kept for so long after the demand for them has gone, and idle ones from a pool that is short."""

FIRST_BACKOFF = 1.0
FIRST_LIMIT_BACKOFF = 10.0
LONGEST_BACKOFF = 120.0
START_FAILURES = 3
"""So many jobs in a row that end before they connect stop their pool."""
RECOVERY = 60.0
"""After so long, new tasks give a stopped pool another chance."""

EXIT_GRACE = 5.0
"""A job that is leaving by itself has so long before it is cancelled."""
CANCEL_AGAIN = 20.0
"""For a job that is still listed. The pause doubles each time."""
CLOSE_PATIENCE = 60.0
"""How long closing waits to see the queue empty."""


def backoff(failures: float, first: float = FIRST_BACKOFF) -> float:
    return float(min(first * 2 ** min(failures - 1, 20), LONGEST_BACKOFF))
