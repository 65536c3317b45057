"""What one request of a warp costs, from the addresses that its lanes give."""

from __future__ import annotations

from metaschedule.codegen.compact.forms import Form
from metaschedule.codegen.cuda.plan import WARP
from metaschedule.common.native.marks import compiled, compiled_class, empty
from metaschedule.common.native.numbers import add_in_order, ceil_div
from metaschedule.cost_model.features.cuda.given import LINE, SECTOR, WORD, Loop


@compiled_class
class Request:
    sectors: float  # of global memory
    wavefronts: float  # cycles of the path that L1 and shared memory have in common
    ways: float = 1.0  # of its bank conflict


@compiled_class
class Activity:
    lanes: int  # how many of the first warp's run the statement
    warps: int  # of a block that have such a lane
    threads: int
    first: list[int]  # the threads whose addresses stand for a warp's


@compiled
def values(form: Form, threads: list[int], bound: list[Loop], block: list[int]) -> list[int]:
    """A form's value in each of some threads. Other loops are at their first iteration."""
    found = [form.const] * len(threads)
    for term in form.terms:
        atom, pitch, dim = term.atom, 1, -1
        if atom.arg:
            for n, arg in enumerate(values(atom.arg, threads, bound, block)):
                found[n] += term.k * (arg // atom.by if atom.is_quotient else arg % atom.by)
            continue
        for loop in bound:
            dim = loop.dim if loop.level == atom.innermost else dim
        for inner in range(dim):
            pitch *= block[inner]
        for n in range(len(threads) * (dim >= 0)):
            found[n] += term.k * (threads[n] // pitch % block[dim])
    return found


@compiled
def activity(limits: list[Form], bound: list[Loop], block: list[int]) -> Activity:
    """Which threads run a statement. `limits` are guards, taken at their first iteration."""
    ends, threads = block[:], empty(int)  # in the order that makes warps
    for loop in bound:
        ends[loop.dim] = min(ends[loop.dim], loop.extent)
    for z in range(ends[2]):
        for y in range(ends[1]):
            for x in range(ends[0]):
                threads.append((z * block[1] + y) * block[0] + x)
    running, lanes, warps, last = threads, 0, 0, -1
    for limit in limits:
        found = values(limit, running, bound, block)
        running = [each for n, each in enumerate(running) if found[n] >= 0] or running
    for each in running:
        lanes, warps, last = lanes + (each < WARP), warps + (each // WARP != last), each // WARP
    return Activity(max(lanes, 1), warps, len(running), threads[: max(lanes, 1)])


@compiled
def _units(addresses: list[int], shift: int, unit: int) -> list[int]:
    found = empty(int)
    for address in addresses:
        add_in_order(found, (address + shift) // unit)
    return found


@compiled
def _are_in_pairs(addresses: list[int], apart: int) -> bool:
    for n, address in enumerate(addresses):
        if n ^ apart < len(addresses) and address != addresses[n ^ apart]:
            return False
    return True


@compiled
def from_banks(addresses: list[int], nbytes: int) -> Request:
    """The cost of a request to shared memory, in which each lane asks for `nbytes`.

    Wide requests go in phases, of as many lanes as fill the banks once. A phase takes twice as
    many lanes if they ask in pairs.
    """
    size, unit, turns = min(LINE // nbytes, WARP), max(nbytes, WORD), 0
    if size < WARP and (_are_in_pairs(addresses, 1) or _are_in_pairs(addresses, 2)):
        size *= 2
    for start in range(0, len(addresses), size):
        banks, most = [0] * (LINE // unit), 0
        for each in _units(addresses[start : start + size], 0, unit):
            banks[each % len(banks)] += 1
            most = max(most, banks[each % len(banks)])
        turns += most
    return Request(0, turns, turns / ceil_div(len(addresses), size))


@compiled
def from_sectors(addresses: list[int], shift: int) -> Request:
    """The mean of a request to global memory and one that is `shift` bytes further on."""
    made = Request(0, 0)
    for by in [0, shift % SECTOR]:
        made.sectors += len(_units(addresses, by, SECTOR)) / 2
        made.wavefronts += len(_units(addresses, by, LINE)) / 2
    return made
