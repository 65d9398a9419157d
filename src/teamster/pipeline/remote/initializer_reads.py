"""What a slot's initializers depend on besides the files that they opened: folders, databases and other targets."""

import os

from msgspec.structs import replace

from teamster.pipeline.remote.recording import FileRead, Found, Recording
from teamster.pipeline.remote.scope import Scope
from teamster.store.reads import UNKNOWN_DIGEST, Listing
from teamster.values import opens
from teamster.values.wire import NeedsNewSlot
from teamster.worker.history import history


def reads_of_initializers(scope: Scope, own_folder: str) -> Found:
    """They ran before any target said what counts, so their events are recorded now.

    What has changed since they began may not be what they saw. Then the call moves to a new slot, or, if this slot is
    new, its result gets a digest that nothing matches.
    """
    recording = Recording(scope, own_folder, (), history.initializer_began_ns, lambda: None)
    with opens.unobserved():
        for event, arguments in history.initializer_events:
            recording.listen(event, arguments)
        found = recording.finish()
    for path, read in list(found.items()):
        if isinstance(read, Listing | FileRead) and _changed_since(path, history.initializer_began_ns):
            if history.can_be_replaced():
                raise NeedsNewSlot("something that its initializer read has changed since")
            if isinstance(read, Listing):
                found[path] = replace(read, digest=UNKNOWN_DIGEST)
            else:
                found[path] = FileRead(replace(read.file, digest=UNKNOWN_DIGEST), read.version)
    return found


def _changed_since(path: str, moment_ns: int) -> bool:
    try:
        return os.stat(path).st_ctime_ns > moment_ns
    except OSError:
        return False
