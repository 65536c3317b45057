"""Schedules, written by hand, for the tests that launch kernels."""

import metaschedule as ms


def threaded(workload="softmax(m=5, n=19)", threads=32):
    """A launch for each stage, and a thread for each element."""
    schedule = ms.Schedule(workload)
    for name in schedule.stages:
        stage = schedule[name]
        own = stage.loops[: len(schedule.workload.tensors[name].shape)]
        block, thread = stage.split(stage.fuse(*own), factor=threads)
        stage.bind(block, "blockIdx.x")
        stage.bind(thread, "threadIdx.x")
    return schedule


def with_shared_memory(kib):
    """One block reverses an array through that much shared memory."""
    size = kib * 256
    x = ms.placeholder((size,), name="X")
    y = ms.compute((size,), lambda i: x[size - 1 - i], name="Y")
    schedule = ms.Schedule(ms.Workload([x], [y]))
    block, _, thread = schedule["Y"].split("i", factors=[size // 1024, 1024])
    schedule["Y"].bind(block, "blockIdx.x")
    schedule["Y"].bind(thread, "threadIdx.x")
    tile = schedule[schedule.cache_read("X", "shared", ["Y"])]
    tile.compute_at("Y", block)
    tile.bind(tile.split(tile.loops[0], factor=1024)[1], "threadIdx.x")
    return schedule


def on_tensor_cores(workload, name, buffers=3, padded=True):
    """Four warps on a tile of 64 by 64, with `buffers` slices of each operand in flight."""
    schedule = ms.Schedule(workload)
    left, right, result = schedule.to_gemm(name, (64, 64, 32))
    schedule[name].reindex(result)
    product = schedule[result]
    product.set_scope("fragment")
    m, n = (product.split(loop, factors=[2, 2, 16]) for loop in "mn")
    k = product.split("k", factors=[2, 16])
    product.reorder("b", m[0], n[0], m[1], n[1], k[0], k[1], m[2], n[2], m[3], n[3], k[2])
    product.bind(product.fuse("b", m[0], n[0]), "blockIdx.x")
    product.bind(m[1], "threadIdx.z")
    product.bind(n[1], "threadIdx.y")
    for loop in (k[1], m[2], n[2]):
        product.unroll(loop)
    product.tensorize(m[3], "mma")

    def in_fragments(stage, intrinsic):
        rows, columns, inner, _ = stage.tile(*stage.loops[1:3], 16, 16)
        stage.unroll(rows)
        stage.unroll(columns)
        stage.tensorize(inner, intrinsic)

    schedule[name].reverse_compute_at(result, n[1])
    in_fragments(schedule[name], "per_lane")
    for operand in (left, right):
        fragment = schedule[schedule.cache_read(operand, "fragment", [result])]
        fragment.compute_at(result, k[1])
        in_fragments(fragment, "ldmatrix")
        tile = schedule[operand]
        tile.set_scope("shared")
        tile.compute_at(result, k[0])
        if padded:
            tile.storage_align(tile.loops[1], 16, 8)
        tile.double_buffer(buffers)
        outer, *threads, vector = tile.split(tile.fuse(*tile.loops), factors=[2, 2, 32, 8])
        tile.unroll(outer)
        for loop, letter in zip(threads, "zyx", strict=True):
            tile.bind(loop, f"threadIdx.{letter}")
        tile.vectorize(vector)
    return schedule
