"""The commands of LSF 10.1, as documented, at a site that enforces memory for the job and counts bare limits in KB."""

import os
import re
import sys
import time

import spool
from spool import ARGUMENTS, leave

REASONS = {
    "memory": "TERM_MEMLIMIT: job killed after reaching LSF memory usage limit",
    "walltime": "TERM_RUNLIMIT: job killed after reaching LSF run time limit",
    "cancelled": "TERM_OWNER: job killed by owner",
}
HOSTS = ("c1", "c2", "c3", "g1")


def name_of(job):
    return f"{job['number']}[{job['index']}]" if job["index"] else str(job["number"])


def refuse(words):
    leave(255, err=f"{words}. Job not submitted.")


def bsub():
    # An argument is a command to run later, and its directives are not read.
    script = sys.stdin.read() if not ARGUMENTS else f"exec {ARGUMENTS[0]}"
    given = spool.directives(script, "#BSUB")
    options = dict(given)
    if unknown := options.keys() - {"-J", "-q", "-P", "-n", "-R", "-M", "-gpu", "-W", "-o", "-rn", "-hl", "-x"}:
        leave(255, err=f"bsub: illegal option -- {unknown.pop()[1:]}")
    if (queue := options.get("-q", "cpu")) not in spool.QUEUES:
        refuse(f"{queue}: No such queue")
    if not (name := re.fullmatch(r"([A-Za-z0-9._-]+)(?:\[1-(\d+)\])?", options.get("-J", "job"))):
        refuse("Bad job name")
    if int(name[2] or 0) > spool.MAX_ARRAY:
        refuse("Job array index too large")
    if not (clock := re.fullmatch(r"(?:(\d+):)?(\d+)", options.get("-W", "0"))):
        refuse("Bad runtime specification")
    memory = options.get("-M", "0")
    slots = int(options.get("-n", 1))
    tile = re.search(r"ptile=(\d+)", " ".join(value for _, value in given))
    share = int(tile[1]) if tile else slots

    def variables(job):
        own = {"LSB_JOBID": str(job["number"]), "LSB_JOBINDEX": str(job["index"] or 0), "LSB_QUEUE": queue}
        own["LSB_MCPU_HOSTS"] = " ".join(f"{host} {share}" for host in HOSTS[: slots // share])
        if gpus := re.match(r"num=(\d+)", options.get("-gpu", "")):
            own["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(int(gpus[1]))))
        return os.environ | own

    number = spool.submit(
        script,
        range(1, int(name[2]) + 1) if name[2] else [None],
        variables,
        name=name[1],
        queue=queue,
        walltime=(int(clock[1] or 0) * 60 + int(clock[2])) * 60,
        memory=int(memory.removesuffix("MB")) * (2**20 if memory.endswith("MB") else 2**10),
        output=options.get("-o", os.devnull),
    )
    if number is None:
        while "LSB_NTRIES" not in os.environ:
            print("User <alice>: Pending job threshold reached. Retrying in 60 seconds...", file=sys.stderr, flush=True)
            time.sleep(60)
        refuse("User <alice>: Pending job threshold reached")
    print("Job is submitted to <cpp> project.")
    print(f"Job <{number}> is submitted to {'' if '-q' in options else 'default '}queue <{queue}>.")


def bjobs():
    *columns, delimiter = ARGUMENTS[ARGUMENTS.index("-o") + 1].split()
    rows = []
    for job in spool.jobs():
        ended = "EXIT" if job["ending"] or job.get("status") else "DONE"
        row = {
            "jobid": job["number"],
            "jobindex": str(job["index"] or 0),
            "stat": {"pending": "PEND", "running": "RUN", "ended": ended}[job["state"]],
            "queue": job["queue"],
            "job_name": job["name"] + (f"[{job['index']}]" if job["index"] else ""),
            "run_time": f"{time.time() - job.get('started', time.time()):.0f} second(s)",
            "runtimelimit": job["walltime"] and f"{job['walltime'] / 60:.1f}/c1",
            "exit_reason": REASONS.get(job["ending"]),
            "pend_reason": job["queue"] == "closed" and "The queue is inactivated by the administrator;",
        }
        if job["state"] != "ended" or "-a" in ARGUMENTS:
            rows.append([str(row[column] or "-") for column in columns])
    if not rows:
        leave(255, err="No job found" if "-a" in ARGUMENTS else "No unfinished job found")
    leave(0, "\n".join(delimiter[-2].join(row) for row in [[column.upper() for column in columns], *rows]))


def bkill():
    if ARGUMENTS[0] == "-J":
        named = [job for job in spool.jobs() if job["name"] == ARGUMENTS[1] and job["state"] != "ended"]
        if not named:
            leave(255, err="No matching job found")
        for job in named:
            if job["number"] == named[-1]["number"]:
                spool.cancel(job)
        leave(0, f"Job <{named[-1]['number']}> is being terminated")
    jobs = {name_of(job): job for job in spool.jobs()}
    done, complaints = [], []
    for name in ARGUMENTS:
        if name in jobs and jobs[name]["state"] != "ended":
            spool.cancel(jobs[name])
            done.append(f"Job <{name}> is being terminated")
        else:
            complaints.append(
                f"Job <{name}>: Job has already finished" if name in jobs else f"Job <{name}> is not found"
            )
    leave(255 * bool(complaints), "\n".join(done), "\n".join(complaints))


def bhist():
    for job in spool.jobs():
        if name_of(job) == ARGUMENTS[-1] and job["state"] == "ended":
            words = (
                f"Completed <exit>; {REASONS[job['ending']]}"
                if job["ending"]
                else f"Exited with exit code {job['status']}"
            )
            line = f"{time.ctime()[:-5]}: {words if job['ending'] or job['status'] else 'Done successfully'};"
            leave(0, f"Job <{name_of(job)}>, User <alice>\n{line[:79]}\n{' ' * 21}{line[79:]}")
    leave(255, err="No matching job found")


def bqueues():
    if "-u" in ARGUMENTS:
        print("QUEUE_NAME      PRIO STATUS          MAX JL/U JL/P JL/H NJOBS  PEND   RUN  SUSP")
        leave(0, "\n".join(f"{queue:16} 30  Open:Active       -    -    -    -     0" for queue in spool.QUEUES))
    for queue in spool.QUEUES:
        print(f"\nQUEUE: {queue}\n  -- A queue.{'  This is the default queue.' * (queue == 'cpu')}\n")
        print("PARAMETERS/STATISTICS\nPRIO NICE STATUS          MAX JL/U JL/P JL/H NJOBS  PEND   RUN")
        print(
            f" 30   20  Open:{'Inact ' if queue == 'closed' else 'Active'}       -    -    -    -     0     0     0\n"
        )
        print("DEFAULT LIMITS:\n RUNLIMIT\n 60.0 min of c1\n\nMAXIMUM LIMITS:\n RUNLIMIT\n 1440.0 min of c1\n")
        print(f"USERS: all\nHOSTS:  {'g1' if queue == 'gpu' else 'standard/'}")


def bhosts():
    print("HOST_NAME          STATUS       JL/U    MAX  NJOBS    RUN  SSUSP  USUSP    RSV")
    # The group `standard` is condensed.
    for host, slots in (dict.fromkeys(HOSTS, 8) if "-X" in ARGUMENTS else {"standard": 24, "g1": 8}).items():
        print(f"{host:18} ok              - {slots:6}      0      0      0      0      0")


def lshosts():
    if "-gpu" in ARGUMENTS:
        print("HOST_NAME   gpu_id       gpu_model   gpu_driver   gpu_factor      numa_id")
        print("g1               0 TeslaV100_PCIE_       396.37          7.0            8")
        print("                 1 TeslaV100_PCIE_       396.37          7.0            8")
    else:
        print("HOST_NAME      type    model  cpuf ncpus maxmem maxswp server RESOURCES")
        print(*(f"{host:12} X86_64 Intel_EM  60.0     8  15.5G   3.9G    Yes ()" for host in HOSTS), sep="\n")


def bmgroup():
    print("GROUP_NAME    HOSTS\nstandard     c1 c2 c3")


def bparams():
    print(f"\tDEFAULT_QUEUE = cpu\n\tMAX_JOB_ARRAY_SIZE = {spool.MAX_ARRAY}\n\tRESOURCE_RESERVE_PER_TASK = N")


def busers():
    print("USER/GROUP          JL/P    MAX  NJOBS   PEND    RUN  SSUSP  USUSP    RSV  MPEND  PJOBS MPJOBS")
    print("alice                  -      -      0      0      0      0      0      0      -      0    500")


def lsid():
    print("IBM Spectrum LSF Standard 10.1.0.14\n\nMy cluster name is one\nMy master name is head")


def blaunch():
    leave(spool.run_elsewhere(" ".join(ARGUMENTS[1:]), shell=True) % 256)


globals()[spool.COMMAND]()
