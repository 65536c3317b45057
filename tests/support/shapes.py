"""Every operator at awkward shapes: 1, primes, and sizes that no vector or tile divides."""

import metaschedule as ms

AWKWARD = {
    "matmul": [
        "matmul(m=37, n=53, k=29)",
        "matmul(m=1, n=67, k=130)",
        "matmul(m=50, n=1, k=101)",
        "matmul(m=1, n=1, k=1)",
        "matmul(m=19, n=26, k=35, transpose_a=true, transpose_b=true)",
        "matmul(m=7, n=20, k=66, transpose_b=true, dtype=float16)",
        "matmul(m=13, n=35, k=9, dtype=int8)",
        "matmul(m=11, n=14, k=21, dtype=float64)",
    ],
    "batch_matmul": ["batch_matmul(b=3, m=7, n=19, k=11)", "batch_matmul(b=17, m=1, n=2, k=5)"],
    "attention_scores": ["attention_scores(b=2, length=13, heads=3, d=10)"],
    "dense": [
        "dense(m=13, n=41, k=17, activation=gelu)",
        "dense(m=1, n=23, k=257)",
        "dense(m=30, n=18, k=12, bias=false, activation=tanh)",
    ],
    "einsum": [
        "einsum('abc,cd,b->da', (5, 3, 7), (7, 11), (3,))",
        "einsum('ii->', (37, 37))",
        "einsum('i,j->ij', (13,), (29,))",
        "einsum('ij->j', (131, 19))",
        "einsum('ij->i', (7, 1031), dtype=int32)",
    ],
    "conv1d": [
        "conv1d(w=31, ci=5, co=19, kernel=3, stride=2, padding=1)",
        "conv1d(w=43, ci=3, co=2, kernel=5, padding=2, dilation=2, channels_first=true)",
    ],
    "conv2d": [
        "conv2d(h=11, w=13, ci=3, co=17, kernel=3, stride=2, padding=1)",
        "conv2d(h=7, w=9, ci=6, co=15, kernel=(3, 2), padding=2, dilation=2, groups=3, n=2)",
        "conv2d(h=1, w=1, ci=13, co=7, kernel=1)",
        "conv2d(h=9, w=23, ci=5, co=11, kernel=3, stride=(1, 2), padding=1, channels_first=true)",
        "conv2d(h=5, w=10, ci=4, co=20, kernel=3, padding=1, groups=2, channels_first=true)",
    ],
    "conv3d": ["conv3d(d=3, h=5, w=7, ci=2, co=9, kernel=3, stride=(1, 2, 1), padding=1)"],
    "conv_bn_relu": ["conv_bn_relu(h=9, w=11, ci=3, co=21, kernel=5, stride=2, padding=2)"],
    "depthwise_conv2d": [
        "depthwise_conv2d(h=11, w=13, c=19, kernel=3, padding=1)",
        "depthwise_conv2d(h=7, w=5, c=5, kernel=3, stride=2, padding=1, multiplier=3)",
    ],
    "capsule_conv2d": ["capsule_conv2d(h=5, w=3, ci=3, co=11, stride=2, padding=1, capsule=3)"],
    "conv1d_transpose": ["conv1d_transpose(w=11, ci=3, co=10, kernel=2, stride=3)"],
    "conv2d_transpose": [
        "conv2d_transpose(h=3, w=5, ci=7, co=19, kernel=4, stride=2, padding=1)",
        "conv2d_transpose(h=4, w=7, ci=2, co=9, kernel=3, stride=2, padding=1)",
    ],
    "conv3d_transpose": ["conv3d_transpose(d=2, h=1, w=3, ci=3, co=5, kernel=(2, 3, 4))"],
    "attention": ["attention(b=2, length=13, heads=3, d=10, keys=19, causal=true)"],
    "feed_forward": ["feed_forward(m=13, d=7, hidden=35)"],
    "inverted_residual": ["inverted_residual(h=9, w=7, ci=5, hidden=19, co=5)"],
    "pool2d": [
        "pool2d(h=13, w=11, c=19, kernel=3, stride=2, padding=1)",
        "pool2d(h=7, w=7, c=35, kernel=7, kind=avg)",
        "pool2d(h=9, w=23, c=1, kernel=2, padding=1, dtype=uint8)",
    ],
    "softmax": ["softmax(m=13, n=101)", "softmax(m=1, n=1031)", "softmax(m=37, n=1)"],
    "layer_norm": ["layer_norm(m=7, n=131)", "layer_norm(m=29, n=3)"],
    "norm": ["norm(m=37, n=53)", "norm(m=1, n=7, b=5)", "norm(m=64, n=96, dtype=float16)"],
    "transpose": ["transpose(shape=(37, 53))", "transpose((3, 17, 1, 10), axes=(3, 0, 2, 1))"],
    "elementwise": [
        "elementwise(shape=(13, 7, 3), ops=(add, gelu, mul, abs, log))",
        "elementwise(shape=1031, ops=(sigmoid, sub, square))",
        "elementwise(shape=(1, 1), ops=max, dtype=int64)",
    ],
}
HALVES = [  # contractions for tensor cores
    "matmul(m=48, n=80, k=96, dtype=float16)",
    "matmul(m=37, n=53, k=129, transpose_a=true, dtype=float16)",
    "matmul(m=40, n=24, k=520, transpose_a=true, transpose_b=true, dtype=float16)",
    "matmul(m=1, n=72, k=64, dtype=float16)",
    "dense(m=21, n=40, k=33, activation=gelu, dtype=float16)",
    "attention_scores(b=2, length=19, heads=3, d=24, dtype=float16)",
    "conv2d(h=9, w=7, ci=16, co=24, kernel=3, padding=1, dtype=float16)",
    "conv2d(h=8, w=8, ci=6, co=18, kernel=3, stride=2, padding=1, groups=3, dtype=float16)",
    "conv2d(h=6, w=8, ci=5, co=11, kernel=3, padding=1, channels_first=true, dtype=float16)",
    "conv_bn_relu(h=9, w=11, ci=3, co=21, kernel=5, stride=2, padding=2, dtype=float16)",
    "conv2d_transpose(h=4, w=5, ci=8, co=12, kernel=3, stride=2, padding=1, dtype=float16)",
]
SCRAMBLED = [  # for random sequences of GPU primitives
    "matmul(m=13, n=10, k=9)",
    "matmul(m=8, n=16, k=12, dtype=float16)",
    "matmul(m=5, n=8, k=7, dtype=int8)",
    "dense(m=7, n=12, k=6, activation=gelu)",
    "softmax(m=7, n=19)",
    "softmax(m=4, n=16, dtype=float16)",
    "layer_norm(m=5, n=12)",
    "conv1d(w=6, ci=4, co=6, kernel=2, padding=1, groups=2)",
    "conv1d_transpose(w=5, ci=2, co=3, kernel=3, stride=2, padding=1)",
    "pool2d(h=5, w=6, c=8, kernel=3, stride=2, padding=1, dtype=uint8)",
    "norm(m=9, n=14, dtype=float64)",
]
EVERY_SHAPE = [text for texts in AWKWARD.values() for text in texts]


def shape(workload):
    """The extents of the largest stage, whatever their order, its operator or its epilogue."""
    stages = ms.Schedule(workload).graph.stages.values()
    main = max((s.definition for s in stages), key=lambda d: (bool(d.reducer), d.iterations))
    return tuple(
        tuple(sorted(n for n in part if n > 1)) for part in (main.shape, main.reduce_shape)
    )
