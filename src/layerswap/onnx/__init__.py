"""Maths as ONNX: a call is a custom op that carries its definition in standard ops."""
