"""Writes tests/data/onnx: a tiny ResNet and a tiny BERT, as PyTorch's two exporters write them.

pip install onnxscript timm transformers && python tests/workloads/onnx/export_samples.py
"""

from pathlib import Path

import onnx
import timm
import torch
import transformers

FOLDER = Path(__file__).parents[2] / "data/onnx"


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        config = transformers.BertConfig(
            vocab_size=20, hidden_size=12, num_hidden_layers=2, num_attention_heads=3,
            intermediate_size=20, max_position_embeddings=16,
        )  # fmt: skip
        self.bert = transformers.BertModel(config, add_pooling_layer=False)

    def forward(self, ids, mask):
        return self.bert(input_ids=ids, attention_mask=mask).last_hidden_state


def export(name, model, inputs, dims, old_opset):
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    given = model.eval(), tuple(inputs.values())
    torch.onnx.export(
        *given, FOLDER / f"{name}-script.onnx", input_names=list(inputs), dynamo=False,
        dynamic_axes=dict.fromkeys(inputs, dims), opset_version=old_opset,
    )  # fmt: skip
    path = FOLDER / f"{name}-dynamo.onnx"
    torch.onnx.export(*given, path, dynamic_shapes=[dims] * len(inputs))
    proto = onnx.load(path, load_external_data=False)
    for each in (proto.graph, *proto.graph.node, *proto.graph.value_info):
        each.ClearField("metadata_props")  # stack traces
    onnx.save(proto, path)


if __name__ == "__main__":
    torch.manual_seed(0)
    FOLDER.mkdir(exist_ok=True)
    resnet = timm.models.ResNet(
        timm.models.resnet.BasicBlock, (2, 2, 1, 1), 5, channels=(4, 6, 6, 8), stem_width=2,
        stem_type="deep", zero_init_last=False,
    )  # fmt: skip
    export("resnet", resnet, {"x": torch.randn(2, 3, 64, 64)}, {0: "batch"}, 11)
    text = {"ids": torch.randint(20, (2, 7)), "mask": torch.ones(2, 7, dtype=torch.long)}
    export("bert", Encoder(), text, {0: "batch", 1: "sequence"}, 14)
