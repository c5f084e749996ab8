"""`export_onnx`: capture a model with its custom ops, and check the file in ONNX Runtime."""
