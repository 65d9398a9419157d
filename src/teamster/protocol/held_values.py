"""What is said about large results, which stay on their workers. Each is known by a key that its slot has made up."""

from msgspec import Struct


class Held(Struct, array_like=True):
    """A call's outcome, in place of its result."""

    key: str
    size: int
    digest: bytes


class Input(Struct, array_like=True):
    """A large result that a batch needs."""

    name: str
    """The key of the blob that stands for it in pickles."""
    key: str
    size: int
    holders: list[str]
    """The addresses of workers that have it."""
    is_from_driver: bool
    """The worker fetches it from the driver instead, as it does a large blob."""


# From a slot to its supervisor, which answers each with one byte, and with a descriptor unless it refuses.


class WantsValue(Struct, tag=True):
    """Asks for the memory that has an input."""

    key: str


class WantsMemory(Struct, tag=True):
    """Asks for memory to write a result to."""


class WroteValue(Struct, tag=True):
    """That memory now has the result of the call at `position`."""

    key: str
    position: int


ValueRequest = WantsValue | WantsMemory | WroteValue


# From the driver to a worker


class SendValue(Struct, tag=True):
    """Answer with `ValueSent`."""

    key: str


class CopyValues(Struct, tag=True):
    """Get these from their holders, which are about to leave."""

    inputs: list[Input]


class HandedOver(Struct, tag=True):
    """The answer to `HandOver`: nothing is lost if the worker leaves now."""


ValueOrder = SendValue | CopyValues | HandedOver


# From a worker to the driver


class ValueSent(Struct, tag=True):
    """The value comes with this message. If it does not, the worker no longer has it."""

    key: str


class Holding(Struct, tag=True):
    """The worker has got a copy from another."""

    key: str


class Lacking(Struct, tag=True):
    """The worker could not get a copy from any other. A batch that needed it is handed back."""

    key: str


class HandOver(Struct, tag=True):
    """The job is ending, its last call has ended, and the worker still has values."""


ValueNews = ValueSent | Holding | Lacking | HandOver
