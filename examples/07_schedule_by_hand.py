"""A packed matrix product with a 6 × 16 register tile, scheduled by hand."""

import numpy as np

import metaschedule as ms

s = ms.Schedule("dense(m=500, n=512, k=256)")
rows, row = s["C"].split("i", factor=6)
blocks, panels, lanes = s["C"].split("j", factors=[4, 16])
s["C"].reorder(blocks, rows, panels, "k", row, lanes)
s["C"].parallel(blocks)
s["C"].unroll("k", factor=4)
s["C"].unroll(row)
s["C"].vectorize(lanes)

# Each thread copies its block of B into panels 16 wide.
packed = s.cache_read("B", "global", ["C"])
s[packed].vectorize(s[packed].transform_layout(lambda k, j: (j // 16, k, j % 16))[-1])
s[packed].compute_at("C", blocks)

# The bias and the ReLU are applied to each tile as it is finished.
s["biased"].compute_inline()
s["relu"].reverse_compute_at("C", panels)
s["relu"].vectorize("j")
print(s)

rng = np.random.default_rng(0)
a, b, bias = (rng.standard_normal(t.shape, np.float32) for t in s.workload.inputs)
np.testing.assert_allclose(ms.build(s)(a, b, bias), np.maximum(a @ b + bias, 0), atol=1e-3)
print(f"{s.workload.flops / ms.measure([s])[0].seconds / 1e9:.0f} GFLOP/s")
