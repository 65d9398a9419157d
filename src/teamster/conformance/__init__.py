"""The checks that every backend must pass. Run them with `python -m teamster.conformance`; see docs/sites.md."""
