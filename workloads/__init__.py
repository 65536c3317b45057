"""Where workloads come from: the operator library, strings, datasets and ONNX models."""
