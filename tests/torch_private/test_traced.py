"""The private names that tracing, compiling and exporting need."""

import logging
import operator
import types

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from layerswap.torch_private import compiling, dynamo, exporting, modes, simulating, tracing

X, aten = torch.ones(2, 3), torch.ops.aten


def test_a_trace_is_free_of_its_callers_modes():
    def state():
        return torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), modes.dispatch_modes()

    with torch.no_grad(), torch.autocast("cpu"), FlopCounterMode(display=False):
        assert tracing.isolated(state) == (True, False, 0)
        with tracing.without_dispatch_modes():
            assert not modes.dispatch_modes()
        with dynamo.outside_of_tracers():
            assert not modes.dispatch_modes()
    with tracing.modes_restored():
        torch.set_grad_enabled(False)
        torch.set_autocast_enabled("cpu", True)
    assert state() == (True, False, 0)
    with TorchFunctionMode(), tracing.without_function_modes():
        assert not modes.function_modes_active()


def test_symbolic_sizes(caplog):
    (mode, sizes), asked = tracing.symbolic_sizes({"N": 7}), []
    tracing.on_size_decision(mode.shape_env, asked.append)
    with mode, tracing.symbolic_friendly():
        fake = torch.empty(sizes["N"], 3)
        assert tracing.size_hint(fake.shape[0]) == 7 and not asked
        assert fake.shape[0] > 5 and asked == [__file__]
        with pytest.raises(Exception) as caught:
            bool(fake.sum() > 0)
    assert tracing.needs_real_data(caught.value) and not tracing.needs_real_data(ValueError())
    assert tracing.is_fake(fake) and not tracing.is_fake(X)
    assert not tracing.is_subclass(fake) and tracing.is_subclass(
        X.as_subclass(type("Own", (torch.Tensor,), {}))
    )
    tracing.forget_symbolic_sizes(mode.shape_env)
    assert not mode.shape_env.fake_tensor_cache


@pytest.mark.parametrize("quiet", [tracing.quiet_fake_tensors, simulating.simulating])
def test_fake_tensors_log_no_error_that_is_caught(quiet, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("torch._subclasses.fake_tensor"), "handlers", [caplog.handler])

    def fail():
        with simulating.static_fake_mode(), pytest.raises(RuntimeError):
            torch.empty(2, 3) @ torch.empty(2, 3)

    with quiet():
        fail()
    assert not caplog.records
    fail()
    assert caplog.records


def test_a_function_mode_sees_a_fake_tensors_device_being_read():
    class Watch(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return "seen"

    simulating.expose_device(fake := simulating.static_fake_mode().from_tensor(X))
    with Watch():
        assert fake.device == "seen"


def test_atens_tables():
    graph = make_fx(lambda x: nn.functional.silu(x), tracing.core_decompositions())(X).graph
    assert aten.sigmoid.default in {node.target for node in graph.nodes}
    assert tracing.named_arguments(graph.call_function(aten.sort.default, (1,)))["dim"] == -1
    assert tracing.mutates(aten.add_.Tensor) and not tracing.mutates(aten.add.Tensor)
    assert compiling.stock_flops(aten.mm, [(2, 3), (3, 4)], (2, 4)) == 48
    assert issubclass(compiling.functional_mode(), tracing.TorchDispatchMode)


def test_dynamic_ints_and_constant_functions():
    @compiling.constant_when_compiled
    def unreadable():
        return int(torch.ones(()).numpy().tobytes()[-1] > 0)

    counter = CompileCounter()
    compiled = torch.compile(lambda x, n: x * n * unreadable(), backend=counter, fullgraph=True)
    assert [compiled(X, compiling.dynamic_int(n))[0, 0] for n in (2, 3)] == [
        2,
        3,
    ] and counter.frame_count == 1


def test_dynamo_is_known_to_watch_after_a_graph_break():
    assert compiling.dynamo_callback() is None
    assert torch.compile(lambda: compiling.dynamo_callback(), backend="eager")() is not None


def test_a_frame_is_kept_from_dynamo():
    counter = CompileCounter()
    for mark, frames in ((compiling.never_compiled, 0), (lambda fn: fn, 1)):
        function = types.FunctionType((lambda x: x.sin()).__code__.replace(), globals())
        assert_close(torch.compile(mark(function), backend=counter)(X), X.sin())
        assert counter.frame_count == frames


def test_a_body_is_handed_over_as_a_graph_with_its_floats_as_constants():
    constants, graphs = compiling.floats_as_constants(), []

    def wrapper(graph):
        graphs.append(graph)
        return graph

    def run(x, scale):
        def body():
            with constants:
                return x * scale

        return compiling.wrapped_after_dynamo(wrapper, body)

    assert_close(torch.compile(run, backend="eager", fullgraph=True, dynamic=True)(X, 0.5), X / 2)
    assert graphs[-1].graph.find_nodes(op="call_function", target=operator.mul)[0].args[1] == 0.5


def test_autograd_and_vmap_work_inside_an_op():
    @torch.library.custom_op("layerswap_test::slope", mutates_args=())
    def slope(x: torch.Tensor) -> torch.Tensor:
        with compiling.autograd_inside_op(), torch.enable_grad():
            return torch.autograd.grad(torch.vmap(torch.square)(x := x.detach().requires_grad_()).sum(), x)[0]

    assert_close(slope(X), X * 2)


def test_exporting():
    with pytest.raises(RuntimeError):
        exporting.assume_size(False)
    with exporting.closing_transforms():
        torch._C._functorch._vmap_increment_nesting(2, "error")
    assert not modes.func_transforms_active()
    with exporting.below_autograd():
        assert not torch.ones(2, requires_grad=True).sin().requires_grad
    assert exporting.aten_op("add.Tensor") is torch.ops.aten.add.Tensor
    assert [*map(exporting.aten_op, ("add.op", "nothing.default"))] == [None] * 2


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad / 2


def step(x, rows, holder):
    holder.last = rows * holder.scale
    with torch.autocast("cpu", enabled=False):
        return {"y": Halved.apply(torch.sin(x)) + holder.last}


def test_dynamo_reads_without_running():
    holder, x = type("Holder", (), {})(), X.clone().requires_grad_()
    holder.scale = 2.0
    dynamo.vary_first_size(x)
    arguments = {"x": x, "rows": X, "holder": holder}
    settings = {"substitutes": {torch.sin: torch.cos}, "enters_torch": False, "guards": True}
    reading = dynamo.read(step, arguments, unguarded=["L['x']"], varying=["L['rows']"], **settings)
    nodes, (effect,) = [*reading.module.graph.nodes], reading.effects
    assert vars(holder) == {"scale": 2.0} and (effect.source, effect.attribute) == ("L['holder']", "last")
    assert (
        effect.stack[-1].lineno
        == dynamo.stack_of(effect.value)[-1].lineno
        == step.__code__.co_firstlineno + 1
    )
    assert isinstance(dynamo.example(reading.nodes[reading.result["y"]]).shape[0], torch.SymInt)
    assert torch.cos in {node.target for node in nodes} and sum(map(dynamo.switches_autocast, nodes)) == 2
    assert reading.getter(["L['rows']"])(arguments)[0] is X and reading.holds(arguments | {"x": None})
    holder.scale = 3.0
    assert not reading.holds(arguments)
    holder.scale = 2.0
    assert reading.holds(arguments)
    for body in reading.module.children():
        assert "_set_grad_enabled" not in dynamo.differentiable_again(body).code
