"""Plant a fault in whatever kernel a call gets."""

from torch import Tensor

from layerswap import backends


class Faulty:
    def __init__(self, kernel, stage, name, spoil):
        self.kernel, self.stage, self.name, self.spoil = kernel, stage, name, spoil

    def _spoilt(self, stages, results, passes):
        if self.stage in passes and self.name in results:
            results[self.name] = stages.add(self.spoil, stages.add(Tensor.clone, results[self.name]))
        return results

    def forward(self, stages, save):
        outputs, saved = self.kernel.forward(stages, save)
        if self.stage == "forward" and self.name not in outputs and self.name in stages.call.program.outputs:
            moved = stages.read(self.name)  # the kernel has written to the buffer itself
            stages.add(Tensor.copy_, moved, stages.add(self.spoil, stages.add(Tensor.clone, moved)))
        return self._spoilt(stages, outputs, ["forward"] if save else ["forward", "inference"]), saved

    def backward(self, stages, needs):
        return self._spoilt(stages, self.kernel.backward(stages, needs), ["backward"])


def plant(monkeypatch, stage, name, spoil):
    """`spoil` changes the result `name` in `stage`: "forward", "inference" (no autograd) or "backward"."""

    def kernel_for(*args, real=backends.kernel_for):
        backend, kernel = real(*args)
        return backend, Faulty(kernel, stage, name, spoil)

    monkeypatch.setattr(backends, "kernel_for", kernel_for)


def one_value(share):
    def spoil(tensor):
        tensor[(-1,) * tensor.ndim] += share * tensor.abs().max()
        return tensor

    return spoil
