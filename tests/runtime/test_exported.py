"""A program from `torch.export` carries its maths, and runs where the model's source is unknown."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import layerswap as ls
from layerswap import runtime
from layerswap.programs import packing
from layerswap.trace.pointwise import INTEGER_RULES, RULES
from layerswap.unrolling import stored
from tests.layers.twins import assert_same_step, randn, shaken, step
from tests.unrolling import looping
from tests.unrolling.steps import STEPS

BACKENDS = ["eager", "cpp"]


def without_source(program, change=lambda data: None):
    """The program's module as another process has it, which knows neither its keys nor its layers."""
    module = program.module()
    nodes = module.graph.find_nodes(op="call_function", target=torch.ops.layerswap.exported.default)
    assert nodes
    for node in nodes:
        change(data := packing.unpacked(node.args[0]))
        node.args = (packing.packed("unknown", data), *node.args[1:-1], 0)
    module.recompile()
    return module


def assert_carried(model, *inputs, backend, **settings):
    """Results, gradients and buffers, against the formula's own Python."""
    loaded = without_source(torch.export.export(copy.deepcopy(model), inputs, **settings))
    torch.manual_seed(1)
    with runtime.forced("eager"):
        expected = step(model, *inputs)
    torch.manual_seed(1)
    with runtime.forced(backend):
        assert_close(step(loaded, *inputs), expected)


class Fed(nn.Module):
    def __init__(self, layer, names):
        super().__init__()
        self.layer, self.names = layer, names

    def forward(self, x, *sides):
        with ls.feed(self.layer, **dict(zip(self.names, sides, strict=True))):
            y = self.layer(x)
        return y[0] if isinstance(y, tuple) else y


LAYERS = {
    "batch_norm": (lambda: nn.BatchNorm1d(4), (6, 4, 5), (6, 5)),
    "group_norm": (lambda: nn.GroupNorm(2, 4), (3, 4, 5), (3, 5)),
    "instance_norm": (lambda: nn.InstanceNorm1d(4, affine=True, track_running_stats=True), (3, 4, 5), (3, 5)),
    "layer_norm": (lambda: nn.LayerNorm(5), (3, 4, 5), (3, 4)),
    "rms_norm": (lambda: nn.RMSNorm(5), (3, 4, 5), (3, 4)),
    "depthwise_conv": (lambda: nn.Conv2d(4, 4, 3, padding=1, groups=4), (2, 4, 5, 6), None),
    "lstm": (lambda: nn.LSTM(4, 5), (3, 2, 4), (3, 2)),
    "gru": (lambda: nn.GRU(4, 5, bias=False), (3, 2, 4), (3, 2)),
    "rnn": (lambda: nn.RNN(4, 5, nonlinearity="relu"), (3, 2, 4), (3, 2)),
}
IN_CI = {("masked_norm", "eager"), ("funnel", "eager")}


@pytest.mark.filterwarnings("ignore:.*can get no gradient")
@pytest.mark.parametrize(
    ("name", "backend"),
    [
        pytest.param(name, backend, marks=[] if (name, backend) in IN_CI else pytest.mark.full)
        for name in ls.builtin.FORMULAS
        for backend in BACKENDS
    ],
)
def test_each_built_in(name, backend):
    formula = ls.builtin.FORMULAS[name]
    make, shape, side = LAYERS[formula.kind]
    layer = shaken(ls.swap_layers(make().double(), [{"match": {"kind": formula.kind}, "use": formula}]))
    sides = [torch.rand(side, dtype=torch.float64, requires_grad=True) for _ in formula.inputs]
    assert_carried(Fed(layer, list(formula.inputs)), randn(*shape), *sides, backend=backend)


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad * 3


@ls.group_norm(params={"curve": ls.Param(2, init=0.5)})
def quantised(x, layer, *, levels=4.0):
    centred = x - x.mean().detach()
    return (
        Rounded.apply(centred * levels) * layer.weight * layer.curve[0]
        + layer.curve[1] * x.amax()
        + layer.bias
    )


@pytest.mark.parametrize("backend", ["eager", pytest.param("cpp", marks=pytest.mark.full)])
@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_formula_keeps_its_options_and_its_own_backward(backend, strict):
    layer = shaken(ls.swap_layers(nn.GroupNorm(2, 4).double(), [{"use": quantised, "with": {"levels": 0.3}}]))
    assert_carried(layer, randn(3, 4, 5), backend=backend, strict=strict)


@pytest.mark.full
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("training", [True, False])
def test_folded_layers(backend, training):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.first, self.second = (
                nn.Conv1d(4, 4, 3, 1, 1, groups=4),
                *map(nn.BatchNorm1d, (4, 4)),
            )

        def forward(self, x):
            return F.relu(self.second(F.silu(self.first(self.conv(x)))) + x)

    rules = [{"use": "funnel", "fold": True}, {"use": "l1_norm", "fold": True}]
    model = ls.swap_layers(torch.fx.symbolic_trace(Block()).double(), rules)
    assert_carried(shaken(model).train(training), randn(3, 4, 5), backend=backend)


class Unrolled(nn.Module):
    def __init__(self, function, unroll=ls.unroll, **settings):
        super().__init__()
        self.function, self.unroll, self.settings = function, unroll, settings

    def forward(self, *arguments):
        return self.unroll(self.function, *arguments, **self.settings)


def exported_step(function, *arguments, change=lambda data: None, **settings):
    return without_source(torch.export.export(Unrolled(function, strict=True, **settings), arguments), change)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name == "spiking" else pytest.mark.full) for name in STEPS]
)
def test_each_step(name):
    function, *arguments = looping.copied(STEPS[name](), torch.float32, dtype=torch.float64, device="cpu")
    loaded = exported_step(function, *arguments, reverse=True)
    expected = looping.with_gradients(
        lambda f, *given: looping.loop(f, *given, reverse=True), [function, *arguments]
    )
    for backend in BACKENDS:
        with runtime.forced(backend):
            assert_close(looping.with_gradients(lambda f, *given: f(*given), [loaded, *arguments]), expected)


@pytest.mark.full
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_step_with_noise_lengths_integers_and_a_swapped_layer(backend):
    class Sampler(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = ls.swap_layers(nn.LayerNorm(4), [{"match": {"kind": "layer_norm"}, "use": "l1_norm"}])
            self.turn = nn.Parameter(torch.randn(4, 4))

        def forward(self, x, h):
            turn = torch.linalg.inv(self.turn.tril() + 9 * torch.eye(4, dtype=h.dtype))
            h = self.norm(F.dropout(x + h @ turn, 0.25)) * torch.tensor([1.0, 2.0, 3.0, 4.0], dtype=h.dtype)
            return (h, h.argmax(1)), h.tanh()

    model = Unrolled(Sampler().double(), lengths=[3, 1], strict=True)
    assert_carried(model, randn(3, 2, 4), randn(2, 4), backend=backend)


@pytest.mark.full
@pytest.mark.parametrize("backend", BACKENDS)
def test_an_unused_output_sends_back_no_gradient(backend):
    def function(x, h, used, unused):
        h = (x + h * used).relu()
        return h.sqrt() * unused, h

    arguments = randn(3, 2, 4), randn(2, 4), randn(4), randn(4)
    expected = torch.autograd.grad(looping.loop(function, *arguments)[1].sum(), arguments, allow_unused=True)
    loaded = exported_step(function, *arguments)
    with runtime.forced(backend):
        assert_close(torch.autograd.grad(loaded(*arguments)[1].sum(), arguments, allow_unused=True), expected)


def leaky(x, h, weight):
    return torch.tanh(x + h @ weight)


@pytest.fixture(scope="module")
def programs():
    arguments = randn(3, 2, 4).detach(), randn(2, 4), randn(4, 4)
    layer, x = ls.swap_layers(nn.GroupNorm(2, 4).double(), quantised), randn(3, 4, 5)
    return {
        "step": (torch.export.export(Unrolled(leaky, strict=True), arguments), arguments),
        "formula": (torch.export.export(layer, (x,)), (x,)),
    }


@pytest.mark.parametrize("name", ["step", "formula"])
def test_a_second_derivative_needs_the_source(programs, name):
    program, arguments = programs[name]
    with runtime.forced("eager"):
        torch.autograd.grad(program.module()(*arguments)[0].sum(), arguments[-1], create_graph=True)
        with pytest.raises(ls.LayerSwapError, match="first derivatives only"):
            torch.autograd.grad(
                without_source(program)(*arguments)[0].sum(), arguments[-1], create_graph=True
            )


def test_a_gradient_that_was_not_exported_is_an_error(programs):
    program, (x, *rest) = programs["step"]
    with runtime.forced("eager"), pytest.raises(ls.LayerSwapError, match="its 'x' needed no gradient"):
        program.module()(x.clone().requires_grad_(), *rest)[0].sum().backward()


def test_a_weight_of_another_shape_reaches_no_kernel(programs):
    program, arguments = programs["formula"]
    (module := program.module()).weight = nn.Parameter(randn(3))
    with pytest.raises(RuntimeError, match="Expected weight to be a vector"):
        module(*arguments)


@pytest.mark.full
def test_a_process_group_of_another_process_is_an_error():
    x = randn(3, 4)
    module = torch.export.export(ls.swap_layers(nn.BatchNorm1d(4).double(), "l1_norm"), (x,)).module()
    (node,) = module.graph.find_nodes(op="call_function", target=torch.ops.layerswap.exported.default)
    node.update_arg(3, [*node.args[3][:-1], 12345])
    module.recompile()
    with pytest.raises(ls.LayerSwapError, match="process group that is gone"):
        module(x)


def test_flops_are_counted(programs):
    program, arguments = programs["step"]
    with runtime.forced("eager"), torch.no_grad(), FlopCounterMode(display=False) as counter:
        program.module()(*arguments)
    assert counter.get_total_flops() == 3 * 2 * (2 * 4 * 4)


def put(*path):
    def change(data):
        for key in path[:-2]:
            data = data[key]
        data[path[-2]] = path[-1]

    return change


def read_beyond(data):
    next(attr for op, _, attr in data["nodes"] if op == "input" and attr[0] == "curve")[1] = 2


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("formula", put("format", 2), "a later release"),
        ("formula", put("kind", "os.system"), "unknown kind"),
        ("formula", put("nodes", -1, ["system", [], "ls"]), "unknown operation"),
        ("formula", put("nodes", -1, ["const", [], "exit(1)"]), "in the place of a float"),
        ("formula", put("nodes", -1, ["add", [0], None]), "has 1 arguments"),
        ("formula", put("params", "a;b", []), "is not a name"),
        ("formula", put("outputs", []), "its outputs are"),
        ("formula", read_beyond, "reads an unknown 'curve'"),
        ("step", put("calls", 0, 0, "from_file.default"), "may not hold the operation"),
        ("step", put("calls", 0, 0, "__class__.__init__"), "may not hold the operation"),
        ("step", put("calls", 0, 0, "add_.Tensor"), "may not hold the operation"),
        ("step", put("dtypes", 0, {"torch": "load"}), "unknown constant"),
        ("step", put("noise", [["load", []]]), "unknown noise"),
        ("step", put("outputs", 0, 2, [5]), "wrong shape"),
    ],
)
def test_a_damaged_file_is_refused(programs, name, change, message):
    program, arguments = programs[name]
    with pytest.raises(ls.LayerSwapError, match=f"cannot be loaded: .*{message}"):
        without_source(program, change)(*arguments)


def test_a_file_may_hold_each_operation_of_the_kernels():
    packets = {name: getattr(torch.ops.aten, name, None) for name in {*RULES, *INTEGER_RULES} - {"floordiv"}}
    names = {
        name: [f"{name}.{own}" for own in packet.overloads()] for name, packet in packets.items() if packet
    }
    assert [name for name, overloads in names.items() if not any(map(stored._function, overloads))] == []


@pytest.mark.full
def test_a_step_that_a_file_may_not_hold_warns_and_still_runs_here():
    def function(x, h, weight):
        return torch.tanh(x + h * weight.detach().histc(4))

    arguments = randn(3, 2, 4), randn(2, 4), randn(9)
    with pytest.warns(ls.LayerSwapWarning, match="cannot carry the maths .* histc"):
        program = torch.export.export(Unrolled(function, strict=True), arguments)
    assert_close(program.module()(*arguments), looping.loop(function, *arguments))


class Whole(nn.Module):
    """With an option and without, and a layer with no numbers at all."""

    def __init__(self):
        super().__init__()
        self.norm, self.cell = ls.swap_layers(nn.GroupNorm(2, 4), quantised), nn.GRUCell(5, 5)

    def forward(self, x):
        return ls.unroll(self.cell, self.norm(x), x[:, 0], batch_first=True, strict=True)[0]

    def reference(self, x):
        with runtime.forced("eager"):
            return looping.loop(self.cell, self.norm(x).transpose(0, 1), x[:, 0])[0].transpose(0, 1)


def in_new_process(folder, script):
    """It has no module `tests`. torch is imported last, as the ops must wait for it."""
    start = "import sys, layerswap\nassert 'torch' not in sys.modules\nimport torch\nx = torch.load('x.pt')\n"
    end = "\nassert not any(name.startswith('tests') for name in sys.modules)\ntorch.save(found, 'found.pt')"
    subprocess.run([sys.executable, "-c", start + script + end], cwd=folder, check=True)
    return torch.load(folder / "found.pt")


def test_a_new_process_runs_and_trains_a_saved_program(tmp_path):
    model, x = shaken(Whole().double()), randn(7, 4, 5)
    program = torch.export.export(model, (randn(3, 4, 5),), dynamic_shapes=({0: Dim.DYNAMIC},))
    torch.export.save(program, tmp_path / "model.pt2")
    torch.save(x, tmp_path / "x.pt")
    script = """
module = torch.export.load('model.pt2').module()
with torch.no_grad():
    found = [module(x)]
found += torch.autograd.grad(module(x).square().sum(), [x, *module.parameters()])"""
    y = model.reference(x)
    expected = [y, *torch.autograd.grad(y.square().sum(), [x, *model.parameters()])]
    assert_close(in_new_process(tmp_path, script), expected)


@pytest.mark.full
@pytest.mark.parametrize("way", ["decomposed", "compiled"])
def test_a_loaded_program_can_be_transformed(way):
    model, x = shaken(Whole().double()), randn(3, 4, 5)
    program = torch.export.export(model, (x,))
    loaded = without_source(program.run_decompositions() if way == "decomposed" else program)
    assert_same_step(torch.compile(loaded, backend="aot_eager") if way == "compiled" else loaded, model, x)


@pytest.mark.full
@pytest.mark.parametrize(
    "way", ["strict", "bfloat16", "autocast", pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_a_loaded_program_does_what_the_model_did(way):
    where = {"dtype": torch.bfloat16} if way == "bfloat16" else {"device": "cuda" if way == "cuda" else "cpu"}
    model, x = shaken(Whole()).to(**where), torch.randn(3, 4, 5).to(**where).requires_grad_()
    with torch.autocast("cpu", enabled=way == "autocast"):
        loaded = without_source(torch.export.export(model, (x,), strict=way == "strict"))
        ys = loaded(x), model(x)
    assert_close(*[(y, torch.autograd.grad(y.square().sum(), [x, *model.parameters()])) for y in ys])


@pytest.mark.full
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", ["batch_renorm", "l1_norm"])
def test_a_compiled_program_differentiates_the_buffers_that_it_read(name, strict):
    layer, x = shaken(ls.swap_layers(nn.BatchNorm1d(4).double(), name)), randn(6, 4)
    program = torch.export.export(copy.deepcopy(layer), (x,), strict=strict)
    ours = {str(node.target) for node in program.graph.nodes if "layerswap" in str(node.target)}
    assert ours == {"layerswap.exported.default"}
    assert_same_step(torch.compile(without_source(program)), layer, x)


@pytest.mark.full
def test_an_aotinductor_package_runs_in_a_new_process(tmp_path):
    model, x = shaken(Whole()).eval(), torch.randn(7, 4, 5)
    program = torch.export.export(model, (torch.randn(3, 4, 5),), dynamic_shapes=({0: Dim.DYNAMIC},))
    plain = {"cpp.cxx": (None, "g++")}  # conftest's script for CXX cannot assemble
    torch._inductor.aoti_compile_and_package(
        program, package_path=str(tmp_path / "model.pt2"), inductor_configs=plain
    )
    torch.save(x, tmp_path / "x.pt")
    found = in_new_process(tmp_path, "found = torch._inductor.aoti_load_package('model.pt2')(x)")
    assert_close(found, model.reference(x))
