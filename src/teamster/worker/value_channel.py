"""A slot's side of the exchange of large values with its supervisor."""

import os
import socket
from collections.abc import Callable

from teamster.protocol.held_values import Held, ValueRequest, WantsMemory, WantsValue, WroteValue
from teamster.protocol.messages import encode
from teamster.values import buffers


class ValueChannel:
    """Asks the supervisor for descriptors of shared memory. It holds no state; in the slot's main thread.

    `on_broken` is called if answers can no longer be received, after which the slot must run no further call.
    """

    def __init__(self, channel: socket.socket, send: Callable[[bytes], None], on_broken: Callable[[], None]) -> None:
        self._channel, self._send, self._on_broken = channel, send, on_broken

    def read(self, key: str) -> memoryview | None:
        """A view that the task may change without harm to anyone. None if the worker no longer has the value."""
        descriptor = self._ask(WantsValue(key))
        if descriptor is None:
            return None
        try:
            return buffers.map_privately(descriptor)
        finally:
            os.close(descriptor)

    def leave(self, parts: list[buffers.Bytes], position: int) -> Held | None:
        """Leave a copy of a call's result with the worker. None if there is no room for it."""
        descriptor = self._ask(WantsMemory())
        if descriptor is None:
            return None
        try:
            digest = buffers.write(descriptor, parts)
        except OSError:
            return None
        finally:
            os.close(descriptor)
        key = os.urandom(16).hex()
        if (descriptor := self._ask(WroteValue(key, position))) is None:
            return None
        os.close(descriptor)
        return Held(key, sum(map(len, parts)), digest)

    def _ask(self, request: ValueRequest) -> int | None:
        try:
            self._send(encode(request))
            _, descriptors, flags, _ = socket.recv_fds(self._channel, 1, 1)
        except BaseException:  # such as one from a task's signal handler
            self._on_broken()
            raise
        if flags & socket.MSG_CTRUNC:  # earlier calls have left this process no descriptor
            self._on_broken()
        return descriptors[0] if descriptors else None
