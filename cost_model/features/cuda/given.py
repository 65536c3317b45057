"""What the compiled GPU features are told of a schedule, by `export`.

A variable is known by its `level`, which here is just a number that no other variable of the
schedule has. The rows and the columns of a tensorized tile are the levels -1 and -2, so that
`forms.substituted` can put a lane's elements in their place.
"""

from __future__ import annotations

from metaschedule.codegen.compact import forms
from metaschedule.codegen.compact.forms import Form
from metaschedule.common.native.marks import compiled, compiled_class, empty
from metaschedule.common.native.numbers import ceil_div, product

SECTOR, LINE, WORD = 32, 128, 4  # bytes; a line is also one word of each bank
GLOBAL, SHARED, LOCAL, FRAGMENT = range(4)  # as in `stage.SCOPES`
MMA, LDMATRIX = 1, 2  # as in `stage.INTRINSICS`, after 0 for none
LANE, PAIR, HALF, STORER, FIRST_LOOP = range(5)  # levels


@compiled
def _taken(code: list[int]) -> Form:
    made = forms.constant(code.pop())
    for _ in range(code.pop()):
        k, by = code.pop(), code.pop()
        if by:
            made.add(forms.part(_taken(code), abs(by), by > 0), k)
        else:
            made.add(forms.variable(code.pop(), code.pop()), k)
    return made


@compiled
def decoded(code: list[int]) -> list[Form]:
    """The forms that `export` has written as numbers, which Python does ten times as fast."""
    rest, found = code[::-1], empty(Form)
    while rest:
        found.append(_taken(rest))
    return found


@compiled_class
class Device:
    multiprocessors: int
    registers: int
    resident_threads: int
    multiprocessor_shared_bytes: int
    l2_bytes: int
    multiply_adds: float
    tensor_multiply_adds: float
    hertz: float
    bytes_per_cycle: list[float]


@compiled_class
class Loop:
    level: int
    extent: int
    copies: int = 1  # of the statement that it unrolls to
    depth: int = 0  # how many of the schedule's loops are outside it
    reduces: bool = False  # it is one of the stage's own reduction loops
    is_vector: bool = False
    dim: int = 0  # of the block, if it is bound to threads

    @property
    def turns(self) -> int:
        """The iterations of the loop that is left after unrolling."""
        return ceil_div(self.extent, self.copies)

    @property
    def form(self) -> Form:
        return forms.variable(self.level, self.extent)


@compiled_class
class Buffer:
    """A tensor's `plan.Home`."""

    scope: int
    size: int  # bytes of an element
    elements: int
    depth: int  # how many loops are outside it: each of their iterations fills it anew
    base: list[int]  # encoded
    extents: list[int]
    strides: list[int]
    virtual: list[Loop]
    threads: list[int]  # dimensions of the block


@compiled_class
class Load:
    indices: list[int]  # encoded, in the definition's axes
    gathered: list[int]  # the dimensions whose index comes from data
    widened: bool  # it is converted once for each load, and not for each use
    selected: bool  # it is read on one side of a condition


@compiled_class
class Expression:
    """A stage's definition."""

    arithmetic: float
    iterations: float
    wide: int  # bytes of what it is computed in
    reduces: bool
    is_copy: bool  # of one element, or else of zero
    stored_at: list[int]  # these two are encoded, in the definition's axes
    tests: list[int]
    loads: list[Load]


@compiled_class
class Role:
    """A stage's `plan.Role`. No list has a loop of one iteration."""

    expression: Expression
    buffer: Buffer
    sources: list[Buffer]  # one for each load
    point: list[int]  # these two are encoded
    guards: list[int]
    outer: int  # how many loops of other stages are around it
    init_depth: int  # and how many loops in all are around its reduction's initialisation
    place: int  # the same for stages that are attached to the same loop
    in_sequence: list[Loop]
    bound: list[Loop]  # to threads
    tensorized: list[Loop]
    virtual: list[Loop]
    slots: list[Loop]
    intrinsic: int
    accumulators: int
    elements: int  # of all copies of its buffer
    buffers: int
    exchanges: int  # shuffles and partial results for each result, in a reduction across threads
    is_exchanged: bool  # through shared memory

    @property
    def tile(self) -> list[Loop]:
        return [each for each in self.tensorized if not each.reduces]


@compiled_class
class Launch:
    roles: list[Role]
    grid: list[Loop]
    block: list[int]
    blocks: int
    warps: int
    shared_bytes: int

    @property
    def threads(self) -> int:
        return product(self.block)


@compiled_class
class Kernel:
    device: Device
    launches: list[Launch]
    stages: int
    in_l2: bool  # all its tensors stay in L2 from one call to the next
    roofline_seconds: float
