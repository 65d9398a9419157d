"""A run file that cannot be read is not a run file that is absent."""

import asyncio
import errno
import shutil
from pathlib import Path

import pytest

from teamster.journal.folder import RunFolder
from teamster.protocol import run_files
from teamster.protocol.run_files import Contact
from teamster.worker.contact import ContactFile

pytestmark = pytest.mark.quick
CONTACT = Contact("driver", ["tls://127.0.0.1:1"])


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(run_files, "_RETRY_PAUSES", (0.0, 0.0))
    folder = RunFolder.create(tmp_path)
    run_files.save(folder.contact, CONTACT)
    return folder


def fail_reads(monkeypatch, number, times):
    read, left = Path.read_bytes, [number] * times

    def read_or_fail(path):
        if left:
            raise OSError(left.pop(), "the server is in trouble")
        return read(path)

    monkeypatch.setattr(Path, "read_bytes", read_or_fail)


def test_one_stale_handle_is_tried_again_and_a_lasting_fault_is_an_error(run, monkeypatch):
    fail_reads(monkeypatch, errno.ESTALE, 1)
    assert run_files.load(run.contact, Contact) == CONTACT
    assert run_files.load(run.path / "absent", Contact) is None
    fail_reads(monkeypatch, errno.EIO, 100)
    with pytest.raises(OSError, match="in trouble"):
        run_files.load(run.contact, Contact)


@pytest.mark.parametrize("fault", ["stale", "refused", "empty", "missing"])
def test_a_worker_keeps_the_contact_that_it_knows_until_the_run_is_deleted(run, fault, monkeypatch):
    async def follow():
        file = ContactFile(run)
        await file.refresh()
        with monkeypatch.context() as patch:
            if fault == "empty":
                run.contact.write_bytes(b"")
            elif fault == "missing":
                run.contact.unlink()
            else:
                fail_reads(patch, errno.ESTALE if fault == "stale" else errno.EACCES, 100)
            await file.refresh()
        assert file.contact == CONTACT and file.error
        shutil.rmtree(run.path)
        await file.refresh()
        assert file.contact.closed

    asyncio.run(follow())
