"""Pickles that many calls share. A small one goes along with each batch; a large one is fetched once by each worker."""

import weakref
from collections.abc import Callable

import xxhash

LARGEST_INLINE = 32 * 1024


class Blob:
    """Whatever needs it holds it. When nothing does, workers are told to forget it."""

    __slots__ = ("__weakref__", "data", "is_secret", "key")

    def __init__(self, key: str, data: bytes | memoryview, is_secret: bool = False) -> None:
        self.key, self.data, self.is_secret = key, data, is_secret

    @property
    def is_inline(self) -> bool:
        """A batch is the argument of a Dask task, and Dask logs the arguments of one that fails."""
        return len(self.data) <= LARGEST_INLINE and not self.is_secret


class Blobs:
    def __init__(self, on_unused: Callable[[str], None]) -> None:
        self._live: weakref.WeakValueDictionary[str, Blob] = weakref.WeakValueDictionary()
        self._on_unused = on_unused

    def of(self, data: bytes, is_secret: bool = False) -> Blob:
        key = xxhash.xxh3_128_hexdigest(data)
        return self._live.get(key) or self.offer(Blob(key, data, is_secret))

    def offer(self, blob: Blob) -> Blob:
        """Let workers fetch it. Returns the one to hold, which may be an equal one that was offered before."""
        if blob.is_inline:
            return blob
        if known := self._live.get(blob.key):
            return known
        weakref.finalize(blob, self._on_unused, blob.key).atexit = False
        return self._live.setdefault(blob.key, blob)

    def find(self, key: str) -> Blob | None:
        return self._live.get(key)
