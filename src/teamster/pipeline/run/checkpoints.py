"""Notices when a branch would resume from checkpoints that another build has saved."""

import os
from contextlib import suppress
from pathlib import Path

from teamster.journal.folder import write_atomically
from teamster.pipeline.plan.context import PlanContext


def old_checkpoint_warning(context: PlanContext, checkpoint: str, build_id: str) -> str | None:
    """A checkpoint belongs to the first build that uses it, until it is emptied. This records that owner."""
    name = context.project.relative(checkpoint)
    record = context.store.layout.checkpoint_owner_file(name)
    with suppress(OSError):  # the warning is not worth a failed build
        if record.exists() and _has_content(Path(checkpoint)):
            if record.read_bytes() == build_id.encode():
                return None
            return (
                f"its checkpoint {name} is from an earlier build, whose code or inputs may have differed, and it may "
                "resume from there. To start afresh, delete that checkpoint, invalidate the target and run again"
            )
        record.parent.mkdir(exist_ok=True)
        write_atomically(record, build_id.encode())
    return None


def _has_content(path: Path) -> bool:
    return path.is_file() or any(files for _, _, files in os.walk(path))
