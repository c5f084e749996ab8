"""The mock must catch what a GPU would trap on or silently get wrong."""

import pytest
import torch

from tests import mock_gpu

pytestmark = [pytest.mark.gpu, pytest.mark.mock]
if mock_gpu.ACTIVE:
    import triton
    import triton.language as tl

    from tests.mock_gpu import gpu
    from tests.mock_gpu.assemble import UnknownInstruction

    @triton.jit
    def total(x, out, start, count, ALIGNED: tl.constexpr):
        at = start + tl.arange(0, 1024)
        if ALIGNED:
            at = tl.max_contiguous(tl.multiple_of(at, 4), 4)
        values = tl.load(x + at, tl.arange(0, 1024) < count, 0.0)
        tl.store(out + tl.arange(0, 1024), values / tl.sum(values))

    @triton.jit
    def sine(x, out):
        tl.store(out + tl.arange(0, 8), tl.sin(tl.load(x + tl.arange(0, 8))))

    @triton.jit
    def product(a, b, out, ROWS: tl.constexpr, TURNED: tl.constexpr):
        rows, depth, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, 64), tl.arange(0, 32)[None, :]
        at = depth[:, None] + columns * 64 if TURNED else depth[:, None] * 32 + columns
        found = tl.dot(tl.load(a + rows * 64 + depth[None, :]), tl.load(b + at))
        tl.store(out + rows * 32 + columns, found)


def shares(x, start=0, count=1024, aligned=False):
    out = torch.empty(1024, device="cuda")
    return total[(1,)](x, out, start, count, aligned), out


@pytest.fixture
def edited():
    """Runs `shares` with its PTX changed by a function."""
    x = torch.rand(1024, device="cuda")
    kernel, out = shares(x)
    torch.testing.assert_close(out, x / x.sum())

    def run(change):
        assert change(kernel.asm["ptx"]) != kernel.asm["ptx"]
        gpu.load(kernel.function, change(kernel.asm["ptx"]))
        shares(x)

    yield run
    gpu.load(kernel.function, kernel.asm["ptx"])


def test_a_missing_barrier_is_caught(edited):
    with pytest.raises(gpu.KernelFault, match="race in shared memory"):
        edited(lambda text: text.replace("bar.sync \t0;", "", 1))


def test_an_unknown_instruction_is_named(edited):
    with pytest.raises(UnknownInstruction, match=r"tanh\.approx\.f32"):
        edited(lambda text: text.replace("div.full.f32", "tanh.approx.f32", 1))


def test_an_access_one_element_out_of_bounds_is_caught():
    x = torch.rand(1001, device="cuda")[:1000]
    shares(x, count=1000)
    with pytest.raises(gpu.KernelFault, match="out-of-bounds access to global memory"):
        shares(x, count=1001)


def test_a_misaligned_load_is_caught():
    x = torch.rand(2048, device="cuda")
    shares(x, start=4, aligned=True)
    with pytest.raises(gpu.KernelFault, match="misaligned access of 16 bytes"):
        shares(x, start=2, aligned=True)


def test_new_memory_holds_nan():
    assert torch.empty(5, device="cuda").isnan().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_sine_of_large_numbers_goes_through_local_memory(dtype):
    x = torch.tensor([0, 1, -3, 1e5, 2e5, -1e9, 1e20, 3e38], dtype=dtype, device="cuda")
    out = torch.empty_like(x)
    assert "ld.local" in sine[(1,)](x, out).asm["ptx"]
    torch.testing.assert_close(out, x.sin())


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize(("rows", "instruction"), [(16, "mma.sync"), (64, "wgmma")])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_tensor_cores(dtype, rows, instruction, turned):
    a, b = (torch.randint(-8, 8, shape).to("cuda", dtype) for shape in ((rows, 64), (64, 32)))
    out = torch.empty(rows, 32, device="cuda")
    assert instruction in product[(1,)](a, b.T.contiguous() if turned else b, out, rows, turned).asm["ptx"]
    assert torch.equal(out, a.float() @ b.float())


def test_a_graph_records_without_running_and_replays():
    x, graph = torch.rand(1024, device="cuda"), torch.cuda.CUDAGraph()
    shares(x)
    before = x.clone()
    with torch.cuda.graph(graph):
        out = 2 * shares(x.add_(1))[1]
    assert torch.equal(x, before)
    for replays in (1, 2):
        graph.replay()
        torch.testing.assert_close(out, 2 * (before + replays) / (before + replays).sum())
