"""The version of this package. It must be that in pyproject.toml."""

VERSION = "0.2.0"
