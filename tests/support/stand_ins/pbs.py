"""The commands of OpenPBS, as recorded, with job history off; or with `torque`, that dialect as documented."""

import os
import pwd
import re
import time
from pathlib import Path

import spool
from spool import ARGUMENTS, leave

TORQUE = spool.SYSTEM == "torque"
CRASHED = spool.FOLDER / "crashed"
EXITS = {"walltime": -11, "memory": -10} if TORQUE else {"walltime": -29, "memory": -27}
DESTINATIONS = {
    "small": {"resources_max.ncpus": 2, "resources_max.walltime": "00:30:00", "max_queued": "[u:PBS_GENERIC=3]"},
    "long": {"resources_max.ncpus": 4, "resources_max.walltime": "04:00:00", "resources_min.walltime": "00:30:01"},
}


def connect(times=1):
    with open(spool.FOLDER / "connections", "a") as log:
        log.write(f"{spool.COMMAND}\n" * times)


def route(cores, walltime, count):
    """Where the routing queue puts jobs: nowhere if they fit no destination, and `route` if that one is too full."""
    if cores <= 2 and walltime <= 1800:
        there = sum(job["queue"] == "small" and job["state"] != "ended" for job in spool.jobs())
        if there + count <= 3:
            return "small"
        if walltime:
            return "route"
    return "long" if cores <= 4 and (not walltime or 1800 < walltime <= 4 * 3600) else None


def name_of(job, index=None):
    index = job["index"] if index is None else index
    return f"{job['number']}{'' if job['index'] is None else f'[{index}]'}.head"


def qsub():
    script = Path(ARGUMENTS[-1]).read_bytes().decode()
    given = spool.directives(script, "#PBS")
    options = dict(given)
    resources = dict(item.split("=", 1) for flag, value in given if flag == "-l" for item in value.split(","))
    if unknown := options.keys() - {
        "-N",
        "-S",
        "-r",
        "-q",
        "-A",
        "-l",
        "-o",
        "-j",
        "-m",
        "-V",
        "-W",
        "-t" if TORQUE else "-J",
    }:
        leave(2, err=f"qsub: invalid option -- '{unknown.pop()[1]}'")
    if not re.fullmatch(r"[A-Za-z0-9._+-]{1,230}", options.get("-N", "job")):
        leave(2, err="qsub: illegal -N value")
    if (queue := options.get("-q", "cpu")) in DESTINATIONS:
        leave(174, err="qsub: Access to queue is denied")
    if queue not in (*spool.QUEUES, "route"):
        leave(170, err="qsub: Unknown queue")
    if unknown := resources.keys() - {
        "walltime",
        *(["nodes", "mem", "pmem"] if TORQUE else ["select", "place", "pmem"]),
    }:
        leave(187, err=f"qsub: Unknown resource Resource_List.{unknown.pop()}")
    count, *chunk = resources.get("nodes" if TORQUE else "select", "1").split(":")
    sizes = dict(item.split("=") for item in chunk)
    memory = resources.get("mem") if TORQUE else sizes.get("mem")
    if memory and not re.fullmatch(r"\d+mb", memory):
        leave(166, err="qsub: Illegal attribute or resource value select.mem")
    indices = [None]
    if span := options.get("-t" if TORQUE else "-J"):
        first, last = map(int, span.split("-"))
        if not TORQUE and first == last:
            leave(2, err="qsub: illegal -J value")
        if not TORQUE and options.get("-r") == "n":
            leave(2, err="qsub:  cannot submit non-rerunable Array Job")
        if len(indices := range(first, last + 1)) > spool.MAX_ARRAY:
            leave(3, err="qsub: Array job exceeds server or queue size limit")

    def variables(job):
        lines = int(sizes.get("ppn" if TORQUE else "mpiprocs", 1))
        spool.path_of(job, "nodes").write_text("".join(f"c{node + 1}\n" * lines for node in range(int(count))))
        own = {"PBS_JOBID": name_of(job), "PBS_QUEUE": queue, "PBS_NODEFILE": str(spool.path_of(job, "nodes"))}
        if job["index"] is not None:
            own["PBS_ARRAYID" if TORQUE else "PBS_ARRAY_INDEX"] = str(job["index"])
        # As in the recorded release, -V exports nothing.
        return own | {"PATH": f"/usr/bin:/bin:{spool.FOLDER}/bin", "OMP_NUM_THREADS": sizes.get("ncpus", "1")}

    clock = [int(part) for part in resources.get("walltime", "0:0:0").split(":")]
    walltime = clock[0] * 3600 + clock[1] * 60 + clock[2]
    if queue == "route" and not (
        queue := route(int(sizes.get("ppn" if TORQUE else "ncpus", 1)), walltime, len(indices))
    ):
        leave(0, f"{900_000 + os.getpid() % 99_999}{'[]' if span else ''}.head")
    after = re.fullmatch(r"depend=afterany:(\d+)\S*", options.get("-W", ""))
    number = spool.submit(
        script,
        indices,
        variables,
        name=options.get("-N", "job"),
        queue=queue,
        walltime=walltime,
        after=after and int(after[1]),
        memory=memory and int(memory[:-2]) * 2**20 * (1 if TORQUE else int(count)),
        output=options["-o"] + ("-^array_index^" if TORQUE and span and options["-o"] != os.devnull else ""),
    )
    if number is None:
        words = "Maximum number of jobs already in queue" if TORQUE else "would exceed queue generic's per-user limit"
        leave(38, err=f"qsub: {words}")
    print(f"{number}{'[]' if span else ''}.head")


def visible():
    """Torque keeps finished jobs for a while. PBS Pro keeps a finished subjob only as long as its array."""
    jobs = spool.jobs()
    alive = {job["number"] for job in jobs if job["state"] != "ended"}
    return [job for job in jobs if TORQUE or job["number"] in alive]


def qselect():
    connect()
    options = dict(zip(ARGUMENTS[::2], ARGUMENTS[1::2], strict=True))
    if options["-u"] == pwd.getpwuid(os.getuid()).pw_name:
        jobs = [job for job in visible() if options.get("-N", job["name"]) == job["name"]]
        leave(0, "\n".join(dict.fromkeys(name_of(job, "") for job in jobs)))


def show(heading, settings):
    print(heading)
    for key, value in settings.items():
        line = f"    {key} = {value}"
        print("\n\t".join(line[start : start + 78] for start in range(0, len(line), 78)))
    print()


def show_job(job):
    state = {"pending": "Q", "running": "R", "ended": "C" if TORQUE else "X"}[job["state"]]
    settings = {"Job_Name": job["name"], "job_state": state, "queue": job["queue"]}
    if job["walltime"]:
        settings["Resource_List.walltime"] = time.strftime("%H:%M:%S", time.gmtime(job["walltime"]))
    if job["queue"] == "closed" and state == "Q":
        settings["comment"] = "Not Running: Queue not started."
    if state == "Q" and job.get("after") and spool.is_waiting(job):
        settings |= {"job_state": "H", "depend": f"afterany:{job['after']}.head@head", "Hold_Types": "s"}
    settings["Variable_List"] = "PBS_O_HOME=/home/alice,PBS_O_LANG=C.UTF-8"
    if "started" in job:
        settings["start_time" if TORQUE else "stime"] = time.ctime(job["started"])
    if job["state"] == "ended":
        settings["exit_status" if TORQUE else "Exit_status"] = EXITS.get(job["ending"], job["status"] or 0)
        if job["ending"] == "cancelled" and not TORQUE:
            settings["substate"] = 91
    show(f"Job Id: {name_of(job)}", settings)


def qstat():
    if ARGUMENTS == ["--version"]:
        leave(0, err="Version: 6.1.3\nCommit: 0") if TORQUE else leave(0, "pbs_version = 23.06.06")
    if ARGUMENTS[0].startswith("-B"):
        cap = "max_job_array_size" if TORQUE else "max_array_size"
        return show("Server: head", {"server_state": "Active", "default_queue": "cpu", cap: spool.MAX_ARRAY})
    if ARGUMENTS == ["-Qf"]:
        for queue in spool.QUEUES:
            cap = {"max_user_queuable": spool.LIMIT} if TORQUE else {"max_queued": f"[u:PBS_GENERIC={spool.LIMIT}]"}
            settings = {"queue_type": "Execution", "resources_max.walltime": "24:00:00", "enabled": True}
            show(f"Queue: {queue}", settings | {"started": queue != "closed"} | (cap if queue == "limited" else {}))
        running = {"enabled": True, "started": True}
        show("Queue: route", {"queue_type": "Route", "route_destinations": ",".join(DESTINATIONS)} | running)
        for queue, limits in DESTINATIONS.items():
            if TORQUE:
                limits = {key.replace("ncpus", "procct"): value for key, value in limits.items()}
                limits |= {"max_user_queuable": 3} if limits.pop("max_queued", None) else {}
            show(f"Queue: {queue}", {"queue_type": "Execution", "from_route_only": True} | limits | running)
        return None
    if TORQUE and "-E" in ARGUMENTS:
        leave(2, err="usage: qstat [-f [-1]] [-W site_specific] [-x] [ job_identifier... | destination... ]")
    asked = [word for word in ARGUMENTS if word[0] != "-"]
    connect(1 if "-E" in ARGUMENTS else len(asked) or 1)
    known = visible()
    asked = asked or list(dict.fromkeys(name_of(job, "") for job in known))
    if "-x" in ARGUMENTS:
        leave(0, err=f"qstat: PBS is not configured to maintain job history {asked[0]}")
    unknown = []
    for name in asked:
        jobs = [job for job in known if name in (name_of(job), name_of(job, ""))]
        if not jobs:
            unknown.append(f"qstat: Unknown Job Id {name}")
        elif "[]" in name:
            show(f"Job Id: {name}", {"Job_Name": jobs[0]["name"], "job_state": "B", "queue": jobs[0]["queue"]})
        for job in jobs if "[]" not in name or "-t" in ARGUMENTS else ():
            show_job(job)
    if "-E" in ARGUMENTS:  # it fails only if it knows none of the jobs
        unknown = unknown[-1:] if len(unknown) == len(asked) else []
    return leave(153 * bool(unknown), err="\n".join(unknown))


def qdel():
    if len(ARGUMENTS) > 1 and "[" in "".join(ARGUMENTS):
        CRASHED.touch()
        return
    status, complaints = 0, []
    for name in ARGUMENTS:
        if not (match := re.fullmatch(r"(\d+)(?:\[(?:(\d+)(?:-(\d+))?)?\])?(?:\.head)?", name)):
            leave(1, err=f"qdel: illegally formed job identifier: {name}")
        indices = range(int(match[2]), int(match[3] or match[2]) + 1) if match[2] else [None]
        jobs = [job for job in visible() if job["number"] == int(match[1])]
        jobs = [job for job in jobs if "[]" in name or job["index"] in indices]
        for job in (alive := [job for job in jobs if job["state"] != "ended"]):
            spool.cancel(job)
        if not alive:
            finished = "for job - COMPLETE" if TORQUE else "for finished array subjob"
            status = 55 if jobs else 153
            complaints.append(f"qdel: Request invalid {finished} {name}" if jobs else f"qdel: Unknown Job Id {name}")
    leave(status, err="\n".join(complaints))


def pbsnodes():
    for node in ("c1", "c2", "c3", "g1"):
        gpus = 2 * (node == "g1")
        if TORQUE:
            settings = {"np": 8, "status": "opsys=linux,physmem=16777216kb,ncpus=8", "gpus": gpus}
        else:
            sizes = {"ncpus": 8, "mem": "16777216kb", "ngpus": gpus}
            settings = {f"resources_available.{key}": size for key, size in sizes.items()} | (
                {"queue": "gpu"} if gpus else {}
            )
        print(node, *(f"     {key} = {value}" for key, value in {"state": "free", **settings}.items()), "", sep="\n")


def pbsdsh():
    if status := spool.run_elsewhere(ARGUMENTS[2 if TORQUE else 3 :]):
        print(f"pbsdsh: task 0x00000001 exit status {status % 512}")


if CRASHED.exists():
    leave(162, err=f"Connection refused\n{spool.COMMAND}: cannot connect to server head (errno=15010)")
globals()[spool.COMMAND]()
