"""`make bench`, or `make bench CASES="million latency"`: each case beside its peers, with two workers."""

import sys

import allocation
import calls
import connections
import pipelines
import scale
import sizes
import starts
import values

CASES = [
    calls.million,
    calls.submits,
    calls.short,
    calls.uneven,
    calls.latency,
    calls.chain,
    values.chains,
    calls.shell,
    starts.first,
    starts.one,
    starts.fresh,
    pipelines.branches,
    pipelines.beside_branches,
    pipelines.failing_calls,
    pipelines.huge,
    pipelines.targets,
    pipelines.array,
    calls.shared,
    calls.stream,
    scale.planning,
    scale.dispatch,
    scale.workers,
    connections.connections,
    starts.commands,
    allocation.mixed,
    allocation.tail,
    allocation.shapes,
    allocation.workloads,
    sizes.autosize,
]


def main(names: list[str]) -> None:
    by_name = {case.__name__: case for case in CASES}
    if unknown := set(names) - by_name.keys():
        sys.exit(f"no such case: {', '.join(unknown)}; choose from {', '.join(by_name)}")
    for name in names or by_name:
        print(f"{name}: {by_name[name].__doc__}", flush=True)
        by_name[name]()


if __name__ == "__main__":
    main(sys.argv[1:])
