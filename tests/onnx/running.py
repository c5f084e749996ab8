"""Models that hold many swapped layers, and a comparison in plain ONNX Runtime."""

import onnx
import onnxruntime
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import layerswap as ls


def swapped(layer, formula, **options):
    """`layer` with `formula`, and with no tensor left at a value that could hide a mistake."""
    rule = {"match": {"kind": formula.kind}, "use": formula, "with": options}
    ls.swap_layers(layer, [rule], backend="eager")
    with torch.no_grad():
        for name, tensor in (*layer.named_parameters(), *layer.named_buffers()):
            if tensor.is_floating_point():
                tensor.add_(torch.rand_like(tensor) * (1.0 if name == "running_var" else 0.3) - 0.1)
    return layer


class Beside(nn.ModuleList):
    """Gives its input to each layer."""

    def forward(self, x):
        return [layer(x) for layer in self]


def run(path, *inputs):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    feed = {arg.name: t.numpy() for arg, t in zip(session.get_inputs(), tree_leaves(inputs), strict=True)}
    return [torch.tensor(array) for array in session.run(None, feed)]


def assert_same(path, model, *inputs, tolerance=2e-5):
    with torch.no_grad():
        wanted = tree_leaves(model.eval()(*inputs))
    torch.testing.assert_close(run(path, *inputs), wanted, rtol=tolerance, atol=tolerance)


def bodies(path):
    """The standard ops in each custom op's definition."""
    return {f.name: [node.op_type for node in f.node] for f in onnx.load(path).functions}


def builtins(kind):
    return [formula for formula in ls.builtin.FORMULAS.values() if formula.kind == kind]
