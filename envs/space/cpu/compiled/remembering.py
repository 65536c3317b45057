"""What each thread remembers between episodes, because it takes long to work out."""

from __future__ import annotations

from metaschedule.common.native import memory
from metaschedule.common.native.marks import blanks, cast, compiled, compiled_class

SLOTS, MOST_BYTES = 2**16, 2**23


@compiled_class
class Known:
    key: int
    value: int = 0  # the address of any object, once there is one


@compiled_class
class Memory:
    slots: list[Known | None]


@compiled
def use_lasting() -> memory.Arena:
    """Makes new objects last, and returns the arena that was in use. It may forget everything."""
    thread = memory.this_thread()
    earlier = memory.use(thread.lasting)
    if not thread.shared or thread.lasting.top - thread.lasting.chunk > MOST_BYTES:
        memory.clear(thread.lasting)
        thread.shared = cast(int, Memory(blanks(Known, SLOTS)))
    return earlier


@compiled
def known(key: int) -> Known:
    """What this thread remembers under a key. Call it only after `use_lasting`."""
    slots = cast(Memory, memory.this_thread().shared).slots
    found = slots[key % SLOTS]
    if not found or found.key != key:
        found = slots[key % SLOTS] = Known(key)
    return found
