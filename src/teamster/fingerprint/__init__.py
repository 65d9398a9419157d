"""Fingerprints that follow code: a function, and all of the project that it reaches."""

from teamster.fingerprint.fingerprinter import CodeFingerprint, Fingerprinter

__all__ = ["CodeFingerprint", "Fingerprinter"]
