"""Runs a kernel's PTX on the host: the very text that a device would be given. It has no clock.

Reading guide. `ptx` parses; `operations` and `warps` say what each instruction does, by the PTX
manual and with nothing from the compiler; `translation` makes host code of one thread;
`access.ll` and `memory` check each access; and `machine` takes the threads from stop to stop.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from metaschedule.codegen.cuda.emit import Code
from metaschedule.codegen.cuda.emulator import machine, ptx
from metaschedule.codegen.cuda.emulator.memory import (
    CELL_BYTES,
    UNWRITTEN,
    GlobalMemory,
    KernelFault,
)
from metaschedule.codegen.language.dtypes import BYTES, Array
from metaschedule.common.resources import require_memory


def emulate(
    text: str, code: Code, inputs: Sequence[Array], outputs: int
) -> tuple[list[Array], int]:
    """Runs the PTX in `text`. Returns the flattened outputs, and the status of the gathers."""
    require_memory(
        "the emulation", sum(each.nbytes + CELL_BYTES * each.size for each in code.buffers)
    )
    functions = ptx.parse(text)
    buffers = [GlobalMemory(code.names[e], e.nbytes, BYTES[e.dtype]) for e in code.buffers]
    for memory, array in zip(buffers, inputs, strict=False):
        memory.fill(array)
    status = [] if code.status is None else [buffers[code.status]]
    for memory in status:
        memory.fill(np.zeros(1, np.int64))
    for launch in code.launches:
        tiles = [
            machine.SharedTile(symbol, code.names[each], start, each.nbytes, BYTES[each.dtype])
            for symbol, start, each in launch.tiles
        ]
        arguments = [buffers[position] for position in launch.arguments]
        machine.launch(functions[launch.function], launch.grid, launch.block, arguments, tiles)
    results = []
    for position in range(len(inputs), len(inputs) + outputs):
        memory = buffers[position]
        if (missing := memory.first_unwritten()) is not None:
            raise KernelFault(UNWRITTEN, f"no thread wrote element {missing} of {memory.name}")
        results.append(memory.data[: memory.nbytes].view(code.buffers[position].dtype))
    return results, sum(memory.data.view(np.int64)[0].item() for memory in status)
