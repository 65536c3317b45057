"""Arenas, and the lists in them. Only compiled code runs this; every value is one 64-bit word."""

from __future__ import annotations

from metaschedule.common.native.marks import Ints, cast, compiled, compiled_class

WORD, AHEAD = 8, 1024  # bytes
FIRST_CHUNK, FIRST_CAPACITY = 4096, 6  # words


@compiled_class
class Arena:
    """Memory that is handed out in order. The first word of a chunk points to the one before."""

    top: int = 0
    end: int = 0
    chunk: int = 0


@compiled_class
class Thread:
    """What each thread has to itself."""

    arena: Arena  # where new objects go
    scratch: Arena  # for what a single call makes
    lasting: Arena  # for results that many calls share
    shared: int = 0  # the address of those results, which their owner keeps here


@compiled_class
class List:
    size: int
    capacity: int
    items: Ints


def this_thread() -> Thread:
    raise NotImplementedError("only compiled code has arenas")


def random_share(generator: int) -> float:
    """As `Generator.random`, given the address of its bit generator."""
    raise NotImplementedError("only compiled code has addresses")


def prefetch(address: int) -> None:
    """Asks the caches for memory that is about to be written."""


def claim(address: int) -> bool:
    """Sets a word to 1. Of all the threads that try, only the one that found 0 gets True."""
    raise NotImplementedError("only compiled code has addresses")


def malloc(nbytes: int) -> int:
    raise NotImplementedError("only compiled code has arenas")


def free(address: int) -> int:
    raise NotImplementedError("only compiled code has arenas")


@compiled
def _grow(arena: Arena, words: int) -> None:
    nbytes = max(2 * (arena.end - arena.chunk), (FIRST_CHUNK + words) * WORD)
    chunk = malloc(nbytes)
    if not chunk:
        raise MemoryError
    cast(Ints, chunk)[0] = arena.chunk
    arena.chunk, arena.top, arena.end = chunk, chunk + WORD, chunk + nbytes


@compiled
def allocate(words: int) -> int:
    arena = this_thread().arena
    if arena.top + words * WORD > arena.end:
        _grow(arena, words)
    start = arena.top
    arena.top = start + words * WORD
    prefetch(start + AHEAD)
    return start


@compiled
def release(chunk: int) -> None:
    """Frees a chunk and those before it."""
    while chunk:
        earlier = cast(Ints, chunk)[0]
        free(chunk)
        chunk = earlier


@compiled
def clear(arena: Arena) -> Arena:
    """Forgets all that is in the arena, and keeps only its largest chunk."""
    if arena.chunk:
        release(cast(Ints, arena.chunk)[0])
        cast(Ints, arena.chunk)[0], arena.top = 0, arena.chunk + WORD
    return arena


@compiled
def use(arena: Arena) -> Arena:
    """Sends new objects to this arena. Returns the one that they went to before."""
    thread = this_thread()
    earlier, thread.arena = thread.arena, arena
    return earlier


@compiled
def use_scratch() -> Arena:
    """As `use`, for the thread's scratch, whose earlier objects are gone."""
    return use(clear(this_thread().scratch))


@compiled
def new_list(size: int) -> List:
    capacity = size + 1 if size else FIRST_CAPACITY
    start = allocate(3 + capacity)
    made = cast(List, start)
    made.size, made.capacity, made.items = size, capacity, cast(Ints, start + 3 * WORD)
    return made


@compiled
def zeros(size: int) -> List:
    made = new_list(size)
    for n in range(size):
        made.items[n] = 0
    return made


@compiled
def _enlarge(values: List) -> None:
    values.capacity = 2 * values.capacity + FIRST_CAPACITY
    items = cast(Ints, allocate(values.capacity))
    for n in range(values.size):
        items[n] = values.items[n]
    values.items = items


@compiled
def append(values: List, item: int) -> None:
    if values.size == values.capacity:
        _enlarge(values)
    values.items[values.size] = item
    values.size += 1


@compiled
def place(values: List, index: int) -> int:
    """The address of an item."""
    position = index + values.size if index < 0 else index
    if not 0 <= position < values.size:
        raise IndexError
    return cast(int, values.items) + position * WORD


@compiled
def pop(values: List, index: int) -> int:
    item: int = cast(Ints, place(values, index))[0]
    for n in range(index + values.size if index < 0 else index, values.size - 1):
        values.items[n] = values.items[n + 1]
    values.size -= 1
    return item


@compiled
def find(values: List, item: int) -> int:
    """The position of the first such item, or -1."""
    for n in range(values.size):
        if values.items[n] == item:
            return n
    return -1


@compiled
def position_of(values: List, item: int) -> int:
    position = find(values, item)
    if position < 0:
        raise ValueError
    return position


@compiled
def sliced(values: List, start: int, stop: int, step: int) -> List:
    """Takes a step of 1, or else reverses the whole list."""
    size = values.size
    assert step == 1 or (step == -1 and start >= size and stop < -size)
    first = max(start + size, 0) if start < 0 else min(start, size)
    last = max(stop + size, 0) if stop < 0 else min(stop, size)
    made = new_list(max(last - first, 0) if step == 1 else size)
    for n in range(made.size):
        made.items[n] = values.items[first + n if step == 1 else size - 1 - n]
    return made


@compiled
def joined(first: List, second: List) -> List:
    made = new_list(first.size + second.size)
    for n in range(made.size):
        made.items[n] = first.items[n] if n < first.size else second.items[n - first.size]
    return made


@compiled
def repeated(values: List, times: int) -> List:
    made = new_list(max(times, 0) * values.size)
    for n in range(made.size):
        made.items[n] = values.items[n] if n < values.size else made.items[n - values.size]
    return made
