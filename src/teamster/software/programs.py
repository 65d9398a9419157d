"""Running the programs that build, pull and load software."""

import os
import subprocess
from collections.abc import Mapping, Sequence

from teamster.model.errors import ConfigError

_QUOTED_LINES = 30


def output_of(
    argv: Sequence[str], failure: str, variables: Mapping[str, str] | None = None, folder: str | None = None
) -> str:
    """What a program prints. If it fails, the error starts with `failure` and quotes the end of what it said."""
    try:
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, env=variables, cwd=folder)
    except OSError as error:
        raise ConfigError(f"{failure}: {argv[0]} cannot be run ({error.strerror})") from None
    if done.returncode:
        said = (done.stderr.strip() or done.stdout.strip()).decode(errors="replace").splitlines()[-_QUOTED_LINES:]
        quoted = "\n".join(f"    {line}" for line in said) or f"    it ended with status {done.returncode}"
        raise ConfigError(f"{failure}:\n{quoted}")
    return os.fsdecode(done.stdout)
