"""Convolutional networks for images, sound and video.

Each function returns the last layer of `depth` blocks. The axes are n (batch), c (channels) and
d, h and w (space). No network has a transposed convolution, which only the test split holds.
"""

from __future__ import annotations

import math

from metaschedule.workloads.generator import layers
from metaschedule.workloads.generator.dense_networks import classifier
from metaschedule.workloads.generator.draws import Draws
from metaschedule.workloads.generator.layers import Layer, activation, add, batch_norm, convolution

RESOLUTIONS = (96, 128, 160, 192, 224, 224, 224, 256, 288, 299, 320, 384)
MOST_CHANNELS = 1024  # a strided block doubles the channels, up to this


def _image(draws: Draws, axes: str, halvings: int, channels: int) -> Layer:
    """The feature map of an image whose sides a network has halved `halvings` times."""
    height = draws.size(*(-(-side >> halvings) for side in RESOLUTIONS))
    width = height * draws.pick(3, 3, 3, 3, 3, 4) // 3
    extents = {"n": draws.size(1, 1, 1, 1, 1, 2, 4, 8), "h": height, "w": width, "c": channels}
    return Layer("X", axes, tuple(extents[axis] for axis in axes))


def _start(draws: Draws, axes: str, *widths: int) -> Layer:
    """A network's stem, or a feature map further in. `widths` are those at a quarter's size."""
    if draws.chance(0.2):
        kernel, channels = draws.pick(3, 3, 5, 7), draws.size(*widths)
        x = _unit(convolution(_image(draws, axes, 0, 3), channels, kernel, 2), "relu")
        return layers.pool("max", x, 3) if axes == "nhwc" else x
    level = draws.between(0, 3)
    return _image(draws, axes, level + 2, draws.size(*(width << level for width in widths)))


def _unit(x: Layer, kind: str) -> Layer:
    return activation(kind, batch_norm(x))


def _stride_and_channels(draws: Draws, x: Layer) -> tuple[int, int]:
    channels = x.extent("c")
    if draws.chance(0.3) and min(layers.spatial_shape(x)) > 7:
        return 2, 2 * channels if 2 * channels <= MOST_CHANNELS else channels
    return 1, channels


def _residual_block(draws: Draws, x: Layer, bottleneck: bool, groups: int) -> Layer:
    stride, channels = _stride_and_channels(draws, x)
    dilation = draws.pick(1, 1, 1, 1, 1, 1, 2, 4) if len(x.axes) < 5 else 1
    if bottleneck:
        inner = max(channels // (4 if groups == 1 else 2), 2)
        groups = math.gcd(groups, inner)
        y = _unit(convolution(x, inner), "relu")
        y = convolution(_unit(convolution(y, inner, 3, stride, groups, dilation), "relu"), channels)
    else:
        y = _unit(convolution(x, channels, 3, stride), "relu")
        y = convolution(y, channels, 3, dilation=dilation)
    shortcut = x if stride == 1 else batch_norm(convolution(x, channels, 1, stride))
    return activation("relu", add(batch_norm(y), shortcut))


def _with_head(draws: Draws, x: Layer) -> Layer:
    if x.axes != "nhwc" or draws.chance(0.8):
        return x
    return classifier(draws, layers.contraction("sum", "ihwj->ij", x))


def resnet(draws: Draws, depth: int) -> Layer:
    """ResNet, ResNeXt or DeepLab, with channels last or first."""
    bottleneck, groups = draws.pick((False, 1), (True, 1), (True, 8), (True, 32))
    widths = (96, 128, 256) if bottleneck else (16, 32, 48, 64, 64)
    x = _start(draws, draws.pick("nhwc", "nhwc", "nchw"), *widths)
    if draws.chance(0.15):
        x = layers.contraction("transpose", f"{x.axes}->nhwc", x) if x.axes == "nchw" else x
    for _ in range(depth):
        x = _residual_block(draws, x, bottleneck, groups)
    return _with_head(draws, x)


def _squeeze_and_excite(x: Layer, kind: str) -> Layer:
    channels = x.extent("c")
    squeezed = convolution(layers.global_pool(x), max(channels // 16, 2))
    excited = convolution(activation(kind, layers.bias(squeezed, "c")), channels)
    return layers.gate(x, activation("sigmoid", layers.bias(excited, "c")))


def mobilenet(draws: Draws, depth: int) -> Layer:
    """The inverted residuals of MobileNet and EfficientNet."""
    kind, excites = draws.pick(("relu6", False), ("relu", False), ("silu", True))
    x = _start(draws, "nhwc", 16, 20, 24, 32, 40)
    for _ in range(depth):
        stride, channels = _stride_and_channels(draws, x)
        inner = x.extent("c") * draws.pick(3, 4, 6, 6)
        y = _unit(convolution(x, inner), kind)
        y = _unit(convolution(y, inner, draws.pick(3, 3, 5), stride, groups=inner), kind)
        y = batch_norm(convolution(_squeeze_and_excite(y, kind) if excites else y, channels))
        x = add(y, x) if stride == 1 else y
    return _with_head(draws, x)


def convnext(draws: Draws, depth: int) -> Layer:
    """ConvNeXt, which may start by cutting an image into patches, as ViT does."""
    if draws.chance(0.3):
        image, patch = _image(draws, "nhwc", 0, 3), draws.size(4, 4, 8, 14, 16)
        channels = draws.size(*(width * max(patch // 4, 1) for width in (64, 96, 128)))
        x = layers.bias(convolution(image, channels, patch, patch, padded=False), "c")
    else:
        x = _start(draws, "nhwc", 40, 48, 64, 80, 96)
    channels = x.extent("c")
    for _ in range(depth):
        y = layers.layer_norm(layers.bias(convolution(x, channels, 7, groups=channels), "c"))
        y = activation("gelu", layers.bias(convolution(y, 4 * channels), "c"))
        x = add(layers.bias(convolution(y, channels), "c"), x)
    return x


def plain_network(draws: Draws, depth: int) -> Layer:
    """Convolutions and pooling with no shortcuts, as in VGG, Inception and U-Net's encoder."""
    x, padded = _start(draws, "nhwc", 16, 32, 48, 64), draws.chance(0.4)
    for _ in range(depth):
        stride, channels = _stride_and_channels(draws, x)
        for kernel in (draws.pick(3, 3, 5), draws.pick(1, 3)):
            y = convolution(x, channels, kernel, padded=padded)
            x = activation("relu", layers.bias(y, "c"))
        if draws.chance(0.7) or stride == 2:
            x = layers.pool(draws.pick("max", "max", "avg"), x, draws.pick(2, 3))
    return x


def audio_network(draws: Draws, depth: int) -> Layer:
    """The 1-D convolutions of Whisper, wav2vec and QuartzNet."""
    length, channels = draws.size(100, 200, 256, 400, 500, 750, 1024), draws.size(40, 64, 80, 128)
    x = Layer("X", "nwc", (1, length, channels))
    kind = draws.pick("gelu", "relu", "tanh")
    for _ in range(2 * depth):
        stride, _ = _stride_and_channels(draws, x)
        groups, kernel = (x.extent("c"), draws.pick(15, 31)) if draws.chance(0.25) else (1, 3)
        channels = groups if groups > 1 else draws.size(64, 128, 192, 256, 384, 512)
        y = convolution(x, channels, kernel, stride, groups, draws.pick(1, 1, 1, 2), False)
        x = activation(kind, layers.bias(y, "c"))
    return x


def video_network(draws: Draws, depth: int) -> Layer:
    """A ResNet of 3-D convolutions."""
    side = draws.size(7, 14, 16, 28)
    x = Layer("X", "ndhwc", (1, draws.size(4, 8, 16), side, side, draws.size(16, 24, 32, 64)))
    for _ in range(depth):
        x = _residual_block(draws, x, draws.chance(0.3), 1)
    return x
