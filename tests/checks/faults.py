"""Plant a fault in whatever kernel a call gets."""

from layerswap import backends


class Faulty:
    def __init__(self, kernel, stage, name, spoil):
        self.kernel, self.stage, self.name, self.spoil = kernel, stage, name, spoil

    def _spoilt(self, results, stages):
        if self.stage in stages and self.name in results:
            results[self.name] = self.spoil(results[self.name].clone())
        return results

    def forward(self, call, save):
        outputs, saved = self.kernel.forward(call, save)
        return self._spoilt(outputs, ["forward"] if save else ["forward", "inference"]), saved

    def backward(self, *args):
        return self._spoilt(self.kernel.backward(*args), ["backward"])


def plant(monkeypatch, stage, name, spoil):
    """`spoil` changes the result `name` in `stage`: "forward", "inference" (no autograd) or "backward"."""
    real = backends.kernel_for
    monkeypatch.setattr(backends, "kernel_for", lambda *args: Faulty(real(*args), stage, name, spoil))


def one_value(share):
    def spoil(tensor):
        tensor[(-1,) * tensor.ndim] += share * tensor.abs().max()
        return tensor

    return spoil
