"""Writes the ONNX files that `models.py` times, all with static shapes and a batch of one.

pip install onnxscript transformers
python benchmarks/networks.py resnet18 mobilenetv2 bert512 minilm minilm-int8
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import typer

FOLDER = Path("build/models")


def _export(model: Any, inputs: dict[str, Any], path: Path) -> None:
    """Uses PyTorch's default exporter, and keeps the weights in the model's own file."""
    import torch

    torch.onnx.export(model.eval(), (), path, kwargs=inputs, verbose=False, external_data=False)


def _image_classifier(kind: str, path: Path, **settings: Any) -> None:
    """The weights are random, and each batch norm has the statistics of the values that it meets.

    So activations have about unit variance at every depth, as in a trained network.
    """
    import torch
    import transformers

    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(num_labels=1000, **settings)
    model = getattr(transformers, f"{kind}ForImageClassification")(config)
    with torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
                layer.weight.uniform_(0.5, 1.5)
                layer.bias.normal_(0, 0.3)
        model.train()(torch.randn(4, 3, 224, 224))
    _export(model, {"pixel_values": torch.randn(1, 3, 224, 224)}, path)


def _encoder(model: Any, tokens: int, path: Path) -> None:
    import torch

    ones = torch.ones(1, tokens, dtype=torch.long)
    _export(model, {"input_ids": ones, "attention_mask": ones.clone()}, path)


def resnet18(path: Path) -> None:
    widths = [64, 128, 256, 512]
    _image_classifier("ResNet", path, layer_type="basic", depths=[2] * 4, hidden_sizes=widths)


def mobilenetv2(path: Path) -> None:
    _image_classifier("MobileNetV2", path, tf_padding=False)


def bert512(path: Path) -> None:
    """BERT-Small at 512 tokens. Its random weights give attention scores of unit variance."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.BertConfig(
        hidden_size=512, num_hidden_layers=4, num_attention_heads=8, intermediate_size=2048,
        initializer_range=512**-0.5,
    )  # fmt: skip
    _encoder(transformers.BertModel(config, add_pooling_layer=False), 512, path)


def minilm(path: Path) -> None:
    """With its published weights, at 128 tokens."""
    import transformers

    name = "sentence-transformers/all-MiniLM-L6-v2"
    _encoder(transformers.AutoModel.from_pretrained(name, add_pooling_layer=False), 128, path)


def minilm_int8(path: Path) -> None:
    """As ONNX Runtime's dynamic quantiser writes it, with its default settings."""
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(onnx.load(file_of("minilm", path.parent)), path)


NETWORKS: dict[str, Callable[[Path], None]] = {
    each.__name__.replace("_", "-"): each
    for each in (resnet18, mobilenetv2, bert512, minilm, minilm_int8)
}


def file_of(name: str, folder: Path) -> Path:
    """The file of one of `NETWORKS`, which is written if it is not there."""
    path = folder / f"{name}.onnx"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        NETWORKS[name](unfinished := path.with_suffix(".unfinished.onnx"))
        unfinished.rename(path)
    return path


def main(names: list[str], folder: Path = FOLDER) -> None:
    for name in names:
        print(file_of(name, folder))


if __name__ == "__main__":
    typer.run(main)
