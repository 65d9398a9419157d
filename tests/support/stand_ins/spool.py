"""What the stand-ins share: a folder of jobs, and for each running job a process that watches over it."""

import contextlib
import fcntl
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

FOLDER, SYSTEM, COMMAND, ARGUMENTS = Path(sys.argv[1]), sys.argv[2], sys.argv[3], sys.argv[4:]
QUEUES = ("cpu", "gpu", "closed", "limited")
NEVER_START = ("closed", "route")
LIMIT = 2
MAX_ARRAY = 1000
GRACE = 5


def leave(status, out="", err=""):
    sys.stdout.write(out and out + "\n")
    sys.stderr.write(err and err + "\n")
    sys.exit(status)


def directives(script, prefix):
    """Each option with its value. Reading stops at the first command."""
    words = []
    for line in script.splitlines():
        if line.startswith(prefix):
            words += shlex.split(line.removeprefix(prefix))
        elif line.strip() and not line.startswith("#"):
            break
    pairs = zip(words, [*words[1:], "-"], strict=False)
    return [(word, "" if following[0] == "-" else following) for word, following in pairs if word[0] == "-"]


def jobs():
    return [json.loads(path.read_text()) for path in sorted(FOLDER.glob("jobs/*.json"))]


def path_of(job, suffix):
    return FOLDER / "jobs" / f"{job['number']}-{job['index'] or 0:04}.{suffix}"


def save(job):
    path_of(job, "draft").write_text(json.dumps(job))
    path_of(job, "draft").replace(path_of(job, "json"))


def submit(script, indices, variables, **job):
    """The new job's number, or None if the queue is full. `variables` gives each element its environment."""
    with open(FOLDER / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        known = jobs()
        there = sum(other["queue"] == "limited" and other["state"] != "ended" for other in known)
        if job["queue"] == "limited" and there + len(indices) > LIMIT:
            return None
        number = max((other["number"] for other in known), default=1000) + 1
        elements = [job | {"number": number, "index": index, "state": "pending", "ending": None} for index in indices]
        for element in elements:
            path_of(element, "sh").write_text(script)
            save(element)
    for element in elements if job["queue"] not in NEVER_START else ():
        if os.fork() == 0:
            os.setsid()
            for stream in range(3):
                os.dup2(os.open(os.devnull, os.O_RDWR), stream)
            _watch(element, variables(element))
            os._exit(0)
    return number


def cancel(job):
    if job["queue"] in NEVER_START:
        save(job | {"state": "ended", "ending": "cancelled", "status": None})
    path_of(job, "cancel").touch()


def run_elsewhere(command, **options):
    """A task of the job on another node, which knows nothing of the script's environment."""
    return subprocess.run(command, env={"PATH": "/bin:/usr/bin"}, cwd="/", **options).returncode


def is_waiting(job):
    """Whether the job that it depends on has not ended."""
    return any(other["number"] == job.get("after") and other["state"] != "ended" for other in jobs())


def _watch(job, variables):
    while job.get("after") and is_waiting(job):
        if path_of(job, "cancel").exists():
            save(job | {"state": "ended", "ending": "cancelled", "status": None})
            return
        time.sleep(0.3)
    # Where the tests run in the background, SIGINT is ignored, and a job could not trap it.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with open(job["output"].replace("^array_index^", str(job["index"])), "a") as output:
        process = subprocess.Popen(
            ["/bin/bash", path_of(job, "sh")], env=variables, cwd="/", stdout=output, stderr=output, process_group=0
        )
        job |= {"state": "running", "started": time.time()}
        save(job)
        while process.poll() is None and not (ending := _overstepped(job, process.pid, output)):
            time.sleep(0.3)
    if process.returncode is None:
        job["ending"] = ending
        if SYSTEM == "lsf":  # it signals every process of the job; the worst order for us is the newest first
            for pid in sorted(_family(process.pid), reverse=True):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGUSR2 if ending == "walltime" else signal.SIGINT)
                time.sleep(0.05)
        else:
            os.killpg(process.pid, signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE)
    family = _family(process.pid)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    for pid in family:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    status = process.wait()
    save(job | {"state": "ended", "status": status if status >= 0 else (128 if SYSTEM == "lsf" else 256) - status})


def _overstepped(job, pid, output):
    if path_of(job, "cancel").exists():
        return "cancelled"
    if job["walltime"] and (used := time.time() - job["started"]) > job["walltime"]:
        print(f"=>> PBS: job killed: walltime {used:.0f} exceeded limit {job['walltime']}", file=output)
        return "walltime"
    if job["memory"] and (used := sum(_family(pid).values())) > job["memory"]:
        print(f"=>> PBS: job killed: mem {used >> 10}kb exceeded limit {job['memory'] >> 10}kb", file=output)
        return "memory"
    return None


def _family(pid):
    """The resident size of a process and of each of its descendants."""
    rows = {}
    for entry in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{entry}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
            rows[int(entry)] = int(fields[1]), int(fields[21]) * os.sysconf("SC_PAGE_SIZE")
    family, generation = {}, {pid} & rows.keys()
    while generation:
        family |= {member: rows[member][1] for member in generation}
        generation = {child for child, (parent, _) in rows.items() if parent in generation}
    return family
