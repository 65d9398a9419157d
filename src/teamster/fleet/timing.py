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
"""A job is not given up before so many good polls in a row have not listed it."""
LISTING_LAG = 180.0
"""How old a listing may be, where a site answers from a cache. It doubles when a job is given up without being seen."""
LONGEST_LISTING_LAG = 3600.0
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
GIVE_WAY = 2.0
"""Idle jobs leave after so long for a job that is pending, if its tasks have no other."""

FIRST_BACKOFF = 1.0
FIRST_LIMIT_BACKOFF = 10.0
LONGEST_BACKOFF = 120.0
START_FAILURES = 3
"""So many jobs in a row that end before they connect stop their pool."""
LOST_SUBMISSIONS = 30
"""So many in a row that make no job, for no known cause, stop a pool whose submissions have worked before."""
GUESSED_LIMITS = 5
"""So many refusals in a row that only look like a limit stop a pool, if the user has no job at all."""
RECOVERY = 60.0
"""After so long, new tasks give a stopped pool another chance."""

EXIT_GRACE = 5.0
"""A job that is leaving by itself has so long before it is cancelled."""
CANCEL_AGAIN = 20.0
"""For a job that is still listed. The pause doubles each time."""
CLOSE_TIMEOUT = 60.0
"""How long closing waits to see the queue empty."""
BETWEEN_EXPLANATIONS = 300.0
"""A pool whose workers keep dying gets one warning in this time, since each asks the accounting and quotes a log."""
