"""The fleet's delays and thresholds, in seconds unless they are counts."""

FIRST_POLL = 1.0
SLOWEST_POLL = 60.0
SLOWEST_POLL_WHILE_WATCHING = 5.0
"""While a job is starting or ending, or a submission is in doubt."""
POLL_BACKOFF = 1.5

ABSENCES = 3
"""A job has gone once so many good polls in a row have not listed it."""
DOUBT = 10.0
"""The least time for which a submission with no answer is looked for, before it is made again."""
START_TIMEOUT = 600.0
"""From a job's start to its first worker's connection, unless `[site] start_timeout` says otherwise."""

SUBMISSIONS_AT_ONCE = 10
SUBMISSION_INTERVAL = 1.0
"""The steady rate, once those are used up."""
TOP_UP_INTERVAL = 1.0
"""Between two arrays of one shape, so that growing demand gathers into large ones."""
SHRINK_DELAY = 10.0
"""Pending jobs are kept for so long after the demand for them has gone."""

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
CLOSE_PATIENCE = 60.0
"""How long closing waits to see the queue empty."""
