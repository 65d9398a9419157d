"""Following the contact file, which tells a worker who drives its run."""

import asyncio
import os
import time

from teamster.journal.folder import RunFolder
from teamster.protocol import run_files
from teamster.protocol.run_files import Contact

READ_TIMEOUT = 2.0


class ContactFile:
    """Owns what was last read of the file. Runs on the supervisor's event loop, and reads in another thread."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self.contact: Contact | None = None
        """None until the file has been read once."""
        self.modified = time.time()
        """When a driver last touched it."""
        self.error: OSError | None = None
        """Why the last read failed, if it did."""
        self._reading: asyncio.Task[None] | None = None

    async def refresh(self) -> None:
        """If the file cannot be read now, what was known stays, and a read that hangs is not waited for."""
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(self._update())
        await asyncio.wait([self._reading], timeout=READ_TIMEOUT)

    async def _update(self) -> None:
        try:
            self.contact, self.modified = await asyncio.to_thread(self._read)
            self.error = None
        except OSError as error:
            self.error = error

    def _read(self) -> tuple[Contact, float]:
        path = self._folder.contact
        if contact := run_files.load(path, Contact):
            with path.open("rb") as file:  # opening makes NFS fetch the file's times
                return contact, os.fstat(file.fileno()).st_mtime
        try:
            os.listdir(self._folder.path)
        except FileNotFoundError:  # the user has deleted the run
            return Contact("", closed=True), time.time()
        raise FileNotFoundError(f"{path} is missing")
