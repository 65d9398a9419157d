"""Pickles that many calls share. A small one goes along with each batch; a large one is fetched once by each worker."""

import weakref
from collections.abc import Callable

import xxhash

LARGEST_INLINE = 32 * 1024


class Blob:
    """Whatever needs it holds it. When nothing does, workers are told to forget it."""

    __slots__ = ("__weakref__", "data", "key")

    def __init__(self, key: str, data: bytes) -> None:
        self.key, self.data = key, data


class Blobs:
    def __init__(self, on_unused: Callable[[str], None]) -> None:
        self._live: weakref.WeakValueDictionary[str, Blob] = weakref.WeakValueDictionary()
        self._on_unused = on_unused

    def of(self, data: bytes) -> Blob:
        key = xxhash.xxh3_128_hexdigest(data)
        return self._live.get(key) or self.offer(Blob(key, data))

    def offer(self, blob: Blob) -> Blob:
        """Let workers fetch it. Returns the one to hold, which may be an equal one that was offered before."""
        if len(blob.data) <= LARGEST_INLINE:
            return blob
        if known := self._live.get(blob.key):
            return known
        weakref.finalize(blob, self._on_unused, blob.key).atexit = False
        return self._live.setdefault(blob.key, blob)

    def find(self, key: str) -> Blob | None:
        return self._live.get(key)
