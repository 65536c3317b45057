"""Defines a computation and a rule that schedules it, and tunes it in that rule's space."""

import metaschedule as ms

X, Y = ms.placeholder((200, 64), name="X"), ms.placeholder((64, 300), name="Y")
k = ms.reduce_axis(64, name="k")
D = ms.compute((200, 300), lambda i, j: ms.sum((X[i, k] - Y[k, j]) ** 2, axis=k), name="D")
distances = ms.Workload([X, Y], [D], name="squared distances")


def tile(draft):
    """A rule: it yields decisions, gets their answers, and applies primitives."""
    stage, lanes = draft.schedule["D"], draft.target.lanes("float32")
    rows = yield ms.Decision("rows", "registers", [1, 2, 3, 4, 6])
    width = yield ms.Decision("width", "vector", [lanes, 2 * lanes, 4 * lanes])
    io, jo, ii, ji = stage.tile("i", "j", rows, width)
    stage.reorder(io, jo, "k", ii, ji)
    stage.parallel(io)
    stage.unroll(ii)
    stage.vectorize(ji)


print(ms.tune(distances, trials=10, rules=[tile]))
