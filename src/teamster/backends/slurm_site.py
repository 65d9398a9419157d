"""What Slurm tells about its partitions, nodes and limits."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

from teamster.backends.commands import Commands
from teamster.model.site import Access, Limit, Minimum, Node, Queue, Site
from teamster.model.units import MIB

_ACCOUNTING_TIMEOUT = 5  # limits are also learnt from refusals, so a hung database is not worth a longer wait
_KIND = re.compile(r"^([^|\s]+)\|(\d+)\+?\|(\d+)\+?\|([^|]*)\|(\d+)\|(\S+)$", re.M)

Record = Mapping[str, str]


def describe(commands: Commands) -> Site:
    kinds = _KIND.findall(commands.run("sinfo", "--all", "--exact", "-h", "-o", "%R|%c|%m|%G|%D|%N").output())
    samples = ",".join(sorted({_first_host(kind[5]) for kind in kinds}))

    def accounting(*arguments: str) -> list[list[str]]:
        listing = commands.optional("sacctmgr", "-nP", "show", *arguments, timeout=_ACCOUNTING_TIMEOUT)
        return [line.split("|") for line in listing.splitlines()]

    with ThreadPoolExecutor() as threads:
        asked = [
            threads.submit(commands.optional, "scontrol", *arguments)
            for arguments in (["-a", "-o", "show", "partition"], ["-o", "show", "node", samples], ["show", "config"])
        ]
        qos_rows = threads.submit(accounting, "qos", "format=Name,MaxSubmitPU,MaxWall")
        association_rows = threads.submit(
            accounting, "assoc", f"user={commands.user}", "format=Cluster,Partition,MaxSubmit,QOS,Account,MaxWall"
        )
        groups = threads.submit(commands.optional, "id", "-Gn")
    partitions, nodes = _records(asked[0].result(), "PartitionName"), _records(asked[1].result(), "NodeName")
    config = dict(re.findall(r"^(\w+) *= *(.*)$", asked[2].result(), re.M))
    enforced = re.search("limits|safe|all", config.get("AccountingStorageEnforce", ""))
    qos = {row[0]: row for row in qos_rows.result() if len(row) == 3 and enforced}
    associations = [row for row in association_rows.result() if len(row) == 6 and row[0] == config.get("ClusterName")]
    memberships = {
        "Accounts": {row[4] for row in associations},
        "Qos": {name for row in associations for name in row[3].split(",") if name},
        "Groups": set(groups.result().split()),
    }

    queues = {}
    for name in dict.fromkeys([*partitions, *(kind[0] for kind in kinds)]):
        partition = partitions.get(name, {})
        times = [read_time(partition.get("MaxTime", "")), read_time(qos.get(partition.get("QoS", ""), [""] * 3)[2])]
        longest = min(filter(None, times), default=None)
        own_kinds = [kind for kind in kinds if kind[0] == name]
        queues[name] = Queue(
            nodes=tuple(_node(kind, nodes.get(_first_host(kind[5]), {}), partition) for kind in own_kinds),
            max_walltime=longest,
            default_walltime=read_time(os.environ.get("SBATCH_TIMELIMIT", ""))
            or read_time(partition.get("DefaultTime", ""))
            or longest,
            open=partition.get("State", "UP") == "UP",
            whole_nodes=partition.get("OverSubscribe") == "EXCLUSIVE" or config.get("SelectType") == "select/linear",
            minimum=Minimum(nodes=max(_number(partition, "MinNodes"), 1)),
            warns_of_preemption=_has_grace(partition, config),
            access=_access(partition, memberships),
            schedules_memory=not own_kinds or any(int(kind[2]) > 1 for kind in own_kinds),
        )
    default = next((name for name, partition in partitions.items() if partition.get("Default") == "YES"), "")
    sizes = [
        config.get("MaxArraySize", ""),
        *re.findall(r"max_array_tasks=(\d+)", config.get("SchedulerParameters", "")),
    ]
    caps = {name: int(row[1]) for name, row in qos.items() if row[1].isdigit()}
    walltimes = [row[2] for name, row in qos.items() if name in memberships["Qos"]]
    walltimes += [row[5] for row in associations if enforced]
    return Site(
        queues=queues,
        default_queue=os.environ.get("SBATCH_PARTITION") or default,
        max_array=min((max(int(size), 1) for size in sizes if size.isdigit()), default=None),
        limits=tuple(_limits(partitions, caps, associations if enforced else [])),
        routes_jobs=config.get("JobSubmitPlugins", "(null)") != "(null)",
        walltime_limits=tuple(sorted(set(filter(None, map(read_time, walltimes))))),
    )


def _has_grace(partition: Record, config: Record) -> bool:
    if config.get("PreemptType") == "preempt/qos":  # the time is then the QOS's, and a job's QOS is not known here
        return True
    return config.get("PreemptType") == "preempt/partition_prio" and _number(partition, "GraceTime") > 0


def _access(partition: Record, memberships: Mapping[str, set[str]]) -> Access:
    """`memberships` has the user's accounts, QOS and groups. An empty set means that they could not be learnt."""
    is_restricted = "YES" in (partition.get("Hidden"), partition.get("RootOnly"), partition.get("ReqResv"))
    for kind, own in memberships.items():
        allowed, denied = (set(partition.get(f"{verb}{kind}", "ALL").split(",")) for verb in ("Allow", "Deny"))
        usable = own - denied if allowed == {"ALL"} else own & allowed
        # The lists also cover the accounts below those that they name, which are not known here.
        if own and not usable and not (kind == "Accounts" and allowed != {"ALL"}):
            return "denied"
        if allowed != {"ALL"} and not usable:
            is_restricted = True
    return "restricted" if is_restricted else "open"


def read_time(text: str) -> float | None:
    """Seconds, from any of Slurm's spellings. None for `UNLIMITED`, `NONE` and their like."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)):
        return None
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return float(int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False)))


def _limits(
    partitions: Mapping[str, Record], caps: Mapping[str, int], associations: list[list[str]]
) -> Iterator[Limit]:
    """A partition's QOS outranks the job's, and that the association.

    Which QOS and account a pool will use is not known here, so the most generous counts.
    """
    rest = set(partitions)
    for qos, most in caps.items():
        if sharing := frozenset(name for name, partition in partitions.items() if partition.get("QoS") == qos):
            rest -= sharing
            yield Limit(most, queues=sharing)

    def cap(rows: Iterable[list[str]]) -> int | None:
        own = [caps.get(qos, int(row[2]) if row[2].isdigit() else None) for row in rows for qos in row[3].split(",")]
        return None if None in own else max(filter(None, own), default=None)

    for name in sorted({row[1] for row in associations} & rest):
        rest.remove(name)
        if bound := cap(row for row in associations if row[1] == name):
            yield Limit(bound, queues=frozenset([name]))
    if rest and (bound := cap(row for row in associations if not row[1])):
        yield Limit(bound, queues=None if rest == set(partitions) else frozenset(rest))


def _node(kind: tuple[str, ...], sample: Record, partition: Record) -> Node:
    _, cores, memory, resources, count, _ = kind
    gpus = re.findall(r"(?:^|,)gpu:(?:([^:,(]+):)?(?:no_consume:)?(\d+)", resources)
    # Slurm takes a node to have 1 MB when the site has not said, and then does not schedule by memory.
    free = [
        int(memory) - _number(sample, "MemSpecLimit") if int(memory) > 1 else 0,
        _number(partition, "MaxMemPerNode"),
    ]
    usable = min(filter(None, free), default=None)
    return Node(
        cores=min(
            filter(None, [int(cores), _number(sample, "CPUEfctv"), _number(partition, "MaxCPUsPerNode")]), default=None
        ),
        memory=usable and usable * MIB,
        gpus=sum(int(amount) for _, amount in gpus),
        gpu_models=tuple(model for model, _ in gpus if model),
        number=int(count),
    )


def _number(record: Record, key: str) -> int:
    return int(record[key]) if record.get(key, "").isdigit() else 0


def _records(listing: str, key: str) -> dict[str, Record]:
    records = (dict(re.findall(r"(?:^| )(\w+)=(\S*)", line)) for line in listing.splitlines())
    return {record[key]: record for record in records if key in record}


def _first_host(hosts: str) -> str:
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]
