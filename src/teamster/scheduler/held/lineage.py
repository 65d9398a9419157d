"""How much the driver keeps in order to compute a large result again, and when keeping the result takes less."""

from msgspec.msgpack import Ext

from teamster.protocol.messages import encode
from teamster.scheduler.blobs import Blob
from teamster.scheduler.chunks import TaskChunk
from teamster.scheduler.held.records import ValueRecord
from teamster.values import wire

STEP_WEIGHT = 5_000
"""About how many bytes a record takes, besides the arguments of its call."""
HEAVIEST = 2**25
"""A lineage of fewer bytes is never a reason to fetch a value."""


def is_too_heavy(record: ValueRecord) -> bool:
    """For a new record: whether a copy of the value would take much less of the driver's memory. Sets its `weight`."""
    assert record.call is not None
    if _arguments_size(record.call) > 2 * record.size:
        return True
    most, own_blobs = max(HEAVIEST, 2 * record.size), _blobs_of(record)
    record.weight = _step_weight(record)
    for each in record.inputs.values():
        record.weight += each.size if each.copy is not None else each.weight
        record.weight += sum(len(blob.data) for blob in _blobs_of(each) - own_blobs)
    if record.weight > 2 * most:  # the sum counts twice what two inputs share
        record.weight = _weigh(record)
        return record.weight > most
    return False


def _weigh(newest: ValueRecord) -> int:
    """Without its largest part, which does not grow with a loop, and which many other lineages may share."""
    found, unvisited = {newest}, [newest]
    blobs: set[Blob] = set()
    while unvisited:
        record = unvisited.pop()
        blobs |= _blobs_of(record)
        unvisited += {each for each in record.inputs.values() if each not in found}
        found.update(record.inputs.values())
    parts = [len(blob.data) for blob in blobs]
    parts += [record.size if record.copy is not None else _step_weight(record) for record in found]
    return sum(parts) - max(parts)


def _arguments_size(call: TaskChunk) -> int:
    (row,) = call.rows
    if type(row) is Ext and row.code == wire.IN_BLOB:
        return sum(len(blob.data) for blob in call.blobs if blob.key.encode() == row.data)
    return len(encode(row))


def _step_weight(record: ValueRecord) -> int:
    return STEP_WEIGHT + (len(encode(record.call.rows)) if record.call else 0)


def _blobs_of(record: ValueRecord) -> set[Blob]:
    if record.call is None or record.call.function is None:
        return set()
    return {record.call.function.blob, *record.call.blobs}
