"""`python -m teamster.conformance [CHECK...]`, in a folder whose teamster.toml declares the checks' pools."""

import sys
import tempfile
import textwrap
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from teamster.backends import open_backend
from teamster.conformance.checks import CHECKS, Harness, expect
from teamster.journal.folder import CONFORMANCE
from teamster.model.config import load_config
from teamster.model.errors import ConfigError, TeamsterError
from teamster.model.fields import suggest
from teamster.tasks.cluster import client_of, cluster_for


def main(names: Sequence[str]) -> bool:
    """Run the named checks, or all of them. True if every one passes."""
    for name in names:
        if name not in CHECKS:
            raise ConfigError(f"there is no check {name!r}; {suggest(name, CHECKS)}")
    config = load_config(Path.cwd())
    lacking = {name: set(CHECKS[name].pools) - config.pools.keys() for name in names or CHECKS}
    if all(lacking.values()):
        raise ConfigError(
            f"the checks need the pools {', '.join(sorted(set().union(*lacking.values())))} in teamster.toml"
        )
    for name, pools in lacking.items():
        if pools:
            print(f"skipped {name}: there is no pool {' or '.join(sorted(pools))}")

    cluster = cluster_for(replace(config, directory=config.directory / CONFORMANCE, keep=0.0))
    run = client_of(cluster).folder
    harness = Harness(cluster, config.pools, open_backend(config), Path(tempfile.mkdtemp(dir=run.path)))
    chosen = [name for name, pools in lacking.items() if not pools]

    def attempt(name: str) -> bool:
        try:
            if name in CHECKS:
                CHECKS[name].run(harness)
            else:
                _expect_empty(harness, run.key)
        except Exception as error:
            waits = textwrap.indent(cluster.why(), " " * 8)
            print(f"FAILED  {name}: {type(error).__name__}: {error}\n{waits}\n", end="", flush=True)
            return False
        print(f"ok      {name}\n", end="", flush=True)
        return True

    with ThreadPoolExecutor(len(CHECKS)) as threads:
        try:
            client_of(cluster).expect_signals()
            # A limit that covers all queues would hold the other checks back, so that one goes alone.
            outcomes = [attempt(name) for name in chosen if name == "limit"]
            outcomes += threads.map(attempt, [name for name in chosen if name != "limit"])
        finally:
            cluster.close()
    return attempt("empty queue") and all(outcomes)


def _expect_empty(harness: Harness, key: str) -> None:
    left = [job for job in harness.queue().values() if key in (job.tag or "")]
    expect(not left, f"these jobs outlived the cluster: {left}")


if __name__ == "__main__":
    try:
        sys.exit(0 if main(sys.argv[1:]) else 1)
    except TeamsterError as error:
        sys.exit(f"teamster: {error}")
