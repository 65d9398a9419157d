"""What a target's software consists of, in a form that can be stored and shown."""

import re

from msgspec import Struct

# A stored spelling: it decides how a variable's value is hashed, so a change would outdate results.
_SECRET = re.compile(r"SECRET|TOKEN|PASS|CREDENTIAL|AUTH|PRIVATE|COOKIE|KEY|(^|_)(PWD|PW|PAT)($|_)", re.IGNORECASE)
_PASSWORD_IN_URL = re.compile(r"://[^/@\s]*:[^/@\s]*@")


def is_secret_variable(name: str, value: str) -> bool:
    return bool(_SECRET.search(name) or _PASSWORD_IN_URL.search(value))


class SoftwareRecord(Struct, frozen=True, omit_defaults=True):
    """Paths are relative to the project where they lie in it."""

    conda: str = ""
    container: str = ""
    image_digest: str = ""
    modules: tuple[str, ...] = ()
    env: dict[str, str | None] = {}
    """A value that looks secret is None."""
    python: str = ""
    packages: dict[str, str] = {}
    """The version, and for conda the build, of each package in the environment or the interpreter."""
