"""A cluster as a notebook shows it."""

from collections.abc import Iterable, Sequence
from html import escape

from teamster.journal.events import STATES_BEFORE_RUNNING
from teamster.scheduler.job_info import JobInfo

_COLUMNS = ("Pool", "Jobs running", "Jobs waiting", "Cores", "GPUs", "Tasks running")


def cluster_html(title: str, pools: Iterable[str], jobs: Sequence[JobInfo], why: str, dashboard: str | None) -> str:
    rows = ["".join(f"<th>{column}</th>" for column in _COLUMNS)]
    for pool in dict.fromkeys([*pools, *(job.pool for job in jobs)]):
        own = [job for job in jobs if job.pool == pool]
        running = [job for job in own if job.state not in STATES_BEFORE_RUNNING]
        cores = sum(job.cores * job.nodes for job in running)
        gpus = sum(job.gpus * job.nodes for job in running)
        cells = (escape(pool), len(running), len(own) - len(running), cores, gpus, sum(job.tasks for job in own))
        rows.append("".join(f"<td>{cell}</td>" for cell in cells))
    parts = [f"<p><b>{escape(title)}</b></p>", "<table>", *(f"<tr>{row}</tr>" for row in rows), "</table>"]
    if why:
        parts.append(f"<pre>{escape(why)}</pre>")
    if dashboard:
        parts.append(f'<p><a href="{escape(dashboard)}" target="_blank">Dashboard</a></p>')
    return "".join(parts)
