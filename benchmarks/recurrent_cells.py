"""Every cell that torchrecurrent exports, unedited, through `ls.unroll` beside its own loop.

python benchmarks/recurrent_cells.py                   values and all gradients, in float64
python benchmarks/recurrent_cells.py --time 200 8 64   forward plus backward in float32 at T, B and H
python -m tests.mock_gpu benchmarks/recurrent_cells.py --device cuda
"""

import argparse
import statistics
import time
from unittest import mock

import steady  # noqa: F401
import torch
import torchrecurrent

import layerswap as ls
from layerswap.backends.timing import in_turns
from layerswap.checks.steps import step_of

NAMES = [name for name in torchrecurrent.__all__ if name.endswith("Cell")]


def made(name, steps, batch, hidden, **where):
    cell = getattr(torchrecurrent, name)(hidden, hidden).to(**where)
    xs, h, c = (torch.randn(*lead, batch, hidden, **where).requires_grad_() for lead in ([steps], [], []))
    has_pair = hasattr(cell, "uses_double_state") and cell.uses_double_state()
    return cell, xs, (h, c) if has_pair else h


def hardsigmoid(x, inplace=False):
    """PyTorch's own backward has 1/6 as a float32, in float64 too."""
    return (x / 6 + 0.5).clamp(0, 1)


def loop(cell, xs, state):
    ys = []
    for x in xs:
        result = cell(x, state)
        if isinstance(result, tuple) and isinstance(result[1], type(state)):
            y, state = result
        else:
            y, state = result[0] if isinstance(result, tuple) else result, result
        ys.append(y)
    return torch.stack(ys), state


def tensors(nest):
    return [nest] if isinstance(nest, torch.Tensor) else [leaf for part in nest for leaf in tensors(part)]


def largest_error(name, device):
    cell, xs, state = made(name, 5, 3, 19, device=device, dtype=torch.float64)
    leaves, found = [*tensors((xs, state)), *cell.parameters()], []
    for parameter in cell.parameters():  # zeros and ones would hide a wrong term
        parameter.data += torch.randn_like(parameter) / 8
    with mock.patch.object(torch.nn.functional, "hardsigmoid", hardsigmoid):
        expected = loop(cell, xs, state)
    for results in (expected, ls.unroll(cell, xs, state, strict=True)):
        torch.manual_seed(0)
        loss = sum((one * torch.randn(one.shape).to(one)).sum() for one in tensors(results))
        found.append([*tensors(results), *torch.autograd.grad(loss, leaves, materialize_grads=True)])
    return max(
        float((a - b).abs().max() / a.abs().max().clamp(min=1e-30)) for a, b in zip(*found, strict=True)
    )


def share_of_the_loop(name, sizes, seconds):
    cell, xs, state = made(name, *sizes, dtype=torch.float32)
    leaves = [*tensors((xs, state)), *cell.parameters()]
    runs = {
        "loop": step_of(lambda: loop(cell, xs, state)[0], leaves, True),
        "unroll": step_of(lambda: ls.unroll(cell, xs, state, strict=True)[0], leaves, True),
    }
    times = in_turns(runs, seconds=seconds)
    return times["loop"], times["unroll"] / times["loop"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--time", nargs=3, type=int, metavar=("T", "B", "H"))
    parser.add_argument("--seconds", type=float, default=0.5, help="for each cell")
    parser.add_argument("--device", default="cpu")
    arguments, shares, wrong = parser.parse_args(), {}, []
    for name in arguments.names:
        if arguments.time:
            seconds, shares[name] = share_of_the_loop(name, arguments.time, arguments.seconds)
            print(f"{name:28} loop {1e3 * seconds:7.1f} ms   unroll / loop {shares[name]:.3f}", flush=True)
        else:
            start, error = time.perf_counter(), largest_error(name, arguments.device)
            print(
                f"{name:28} error {error:.0e}   first call {time.perf_counter() - start:4.1f} s", flush=True
            )
            wrong += [] if error < 1e-10 else [name]
    if shares:
        worst = max(shares, key=shares.get)
        print(f"median {statistics.median(shares.values()):.3f}; worst {shares[worst]:.3f} ({worst})")
    else:
        print(f"{len(arguments.names) - len(wrong)} of {len(arguments.names)} run fused and match their loop")
    raise SystemExit(bool(wrong))


if __name__ == "__main__":
    main()
