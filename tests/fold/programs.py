"""Random models, put to random uses: folded with the set `fast`, each must do all that its stock twin does.

A program follows from its seed. `benchmarks/fold_programs.py` runs many, and prints one.
"""

import contextlib
import copy
import io
import random
from collections import Counter
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import layerswap as ls
from tests.fold.models import module_from

LAYERS = [
    *["nn.BatchNorm2d(4)"] * 4,
    "nn.GroupNorm(2, 4)",
    "nn.Conv2d(4, 4, 3, padding=1, groups=4)",
    "NormAct(4)",
    "Delegating(4)",
]
ACTIVATIONS = ["nn.ReLU()", "nn.ReLU(inplace=True)", "nn.SiLU()"]
STEPS = [
    "self.act({})",
    "self.act({})",
    "F.relu({})",
    "{}.relu_()",
    "F.silu({}, inplace=True)",
    "self.skip({})",
]
SUMS = ["{} + r", "r + {}", "{} + self.side(r)", "torch.add({}, r)", "{} + r[:1]", "torch.maximum(r, {})"]
CONDITIONS = [
    "self.flag",
    "not self.flag",
    "self.level > 0",
    "shift is not None",
    "self.training",
    "self.is_warm",
    "self.other.running_mean.sum() > 0",
    "len(x) == 2",
    "torch.is_grad_enabled()",
]
# Each could tell if a layer ran late, or if `y` were not its plain result.
INTRUSIONS = [
    "x.mul_(0.5)",
    "x += 1",
    "r = r * 2",
    "r = self.side(r)",
    "r = self.other(r)",
    "y += r",
    "y += self.side(r)",
    "r += y",
    "y *= 2",
    "y[:, 0] = 1",
    "y = self.other(y)",
    "y = self.drop(y)",
    "z = y",
    "y, z = z, y",
    "self.seen.append(y)",
    "self.seen.append(torch.tensor(y.tolist()))",
    "self.seen += [one.clone() for one in self.buffers()]",
    "self.seen.extend(one * 2 for one in (y, r))",
    "y = checkpoint(self.act, y * 1, use_reentrant=False)",
    "y = self.finish(y)",
    "with torch.no_grad():\n    z = F.relu(y)",
    "for module in (self.other, self.act):\n    y = module(y)",
    "try:\n    y = self.act(self.other(y[0]))\nexcept ValueError:\n    y = y + 1",
    "if self.fails:\n    raise KeyError",
    "if self.level > 1:\n    return y",
]
BLOCK = """
class {name}(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.layer, self.other = nn.Conv2d(4, 4, 1), {layer}, nn.BatchNorm2d(4)
        self.act, self.side, self.skip, self.drop = {act}, {side}, nn.Identity(), nn.Dropout(0.25)
        self.flag, self.level, self.fails, self.seen = {flag}, 0, False, []

    @property
    def is_warm(self):
        return self.other.num_batches_tracked % 2 == 1

    def finish(self, y):
        return self.act(self.other(y))

    def forward(self, x, shift=None):
        x = x * 1
        r = z = x.cos()
{body}
"""


def sequence(rng, depth=0):
    members = []
    for _ in range(rng.randint(1, 2)):
        members += ["nn.Conv2d(4, 4, 1)"] * rng.randint(0, 1) + rng.choices(LAYERS, k=rng.choice([1, 1, 2]))
        members += rng.choice([[], [], ["nn.Identity()"]]) + rng.choices(ACTIVATIONS, k=rng.choice([0, 1, 1]))
    if depth < 1 and rng.random() < 0.3:
        members[0] = sequence(rng, depth + 1)
    return f"nn.Sequential({', '.join(members)})"


def body(rng):
    lines, value = [], rng.choice(["self.layer(x)", "self.layer(self.conv(x))"])
    for _ in range(rng.randint(1, 3)):
        if rng.random() < 0.65:  # or else the next step goes around this one
            lines.append(f"y = {value}")
            value = "y"
            for line in rng.choices(INTRUSIONS, k=rng.choice([0, 0, 0, 1, 1, 2])):
                is_sure = rng.random() < 0.3
                lines.append(line if is_sure else f"if {rng.choice(CONDITIONS)}:\n{indented([line])}")
        value = rng.choice(STEPS if rng.random() < 0.6 else [f"({one})" for one in SUMS]).format(value)
    ending = rng.choice(["return {}", "return {}", "return {} * z", "y = {}\nreturn y - r"])
    return indented([indented([*lines, ending.format(value)])])


def indented(statements):
    return "\n".join("    " + line for statement in statements for line in statement.split("\n"))


def source(seed):
    rng, text, members = random.Random(seed), "", []
    for at in range(rng.randint(1, 3)):
        if rng.random() < 0.3:
            members.append(sequence(rng))
            continue
        side = rng.choice(["nn.Identity()", "nn.Sequential()", "nn.Conv2d(4, 4, 1)", sequence(rng, 1)])
        parts = {"layer": rng.choice([*LAYERS, sequence(rng, 1)]), "act": rng.choice(ACTIVATIONS)}
        text += BLOCK.format(name=f"Block{at}", side=side, flag=rng.random() < 0.3, body=body(rng), **parts)
        members.append(f"Block{at}()")
    return f"{text}\ndef build():\n    return nn.Sequential({', '.join(members)})\n"


class User:
    """Does things to one model. Each method named in `ACTIONS` takes a generator, and returns what it saw."""

    def __init__(self, model):
        self.model, self.hooks, self.seen = model, [], []

    def pick(self, rng, cls=nn.Module):
        return rng.choice([one for one in self.model.modules() if isinstance(one, cls)] or [cls(4)])

    def blocks(self):
        return [one for one in self.model.modules() if hasattr(one, "is_warm")]

    def step(self, rng, function=None, before_backward=contextlib.nullcontext):
        x = torch.randn(rng.choice([2, 2, 3]), 4, 3, 2, dtype=torch.float64)
        x = x.contiguous(memory_format=rng.choice([torch.contiguous_format] * 3 + [torch.channels_last]))
        y = (function or self.model)(x.requires_grad_() * 1)
        if y.requires_grad:
            with before_backward():
                y.backward(torch.randn(y.shape, dtype=y.dtype))
        return y, x.grad

    def infer(self, rng):
        with rng.choice([torch.no_grad, torch.inference_mode])():
            return self.step(rng), self.step(rng, self.blocks() and partial(self.blocks()[0], shift=1))

    def call_a_part(self, rng):
        parts = [self.pick(rng), self.model[:1], *(partial(one, shift=1) for one in self.blocks())]
        return self.step(rng, rng.choice(parts))

    def recompute(self, rng):
        """A hook or a mode may be there for the forward alone, or for the backward alone."""
        watchers = [contextlib.nullcontext, partial(FlopCounterMode, display=False)]
        watchers += [partial(self.pick(rng).register_forward_hook, lambda *call: None)] * 2
        first, second, is_reentrant = rng.choice(watchers), rng.choice(watchers), rng.random() < 0.25

        def function(x):
            with first():
                return checkpoint(lambda x: self.model(x * 1), x, use_reentrant=is_reentrant).sin()

        # A recomputation that stops early may or may not have moved the last norm's statistics again.
        with torch.utils.checkpoint.set_checkpoint_early_stop(False), self.steady():
            return self.step(rng, function, second)

    @contextlib.contextmanager
    def steady(self):
        """No branch may depend on a buffer, or the stock recomputation would take another."""
        norms = [one.other for one in self.blocks() if one.other.training]
        for norm in norms:
            norm.eval()
        try:
            yield
        finally:
            for norm in norms:
                norm.train()

    def differentiate_twice(self, rng):
        def gradient(x):
            return torch.autograd.grad(self.model(x * 1).sin().sum(), x, create_graph=True)[0]

        return self.step(rng, gradient)

    def lend_weights(self, rng):
        weights = {name: 1.5 * one for name, one in self.model.named_parameters()}
        return self.step(rng, partial(torch.func.functional_call, self.model, weights))

    def patch(self, rng):
        home, name = rng.choice(
            [(F, "relu"), (torch, "relu"), (nn.ReLU, "forward"), (nn.Identity, "forward")]
        )
        original = getattr(home, name)
        setattr(home, name, lambda *args, **kwargs: next(filter(torch.is_tensor, args)).tanh())
        try:
            return self.step(rng)
        finally:
            setattr(home, name, original)

    def stop_early(self, rng):
        def stop(*call):
            raise KeyError

        for block in self.blocks():
            block.fails = rng.random() < 0.5
        with self.pick(rng).register_forward_hook(stop), contextlib.suppress(KeyError):
            self.model(torch.randn(2, 4, 3, 2, dtype=torch.float64))
        for block in self.blocks():
            block.fails = False

    def hook(self, rng):
        module, see = self.pick(rng), self.seen.append
        ways = [
            (module.register_forward_hook, lambda _, args, y: see((args[0], y))),
            (module.register_forward_hook, lambda _, args, y: y * 2),
            (module.register_forward_pre_hook, lambda _, args: see(args[0].clone())),
            (nn.modules.module.register_module_forward_hook, lambda _, args, y: see(y.clone())),
        ]
        register, hook = rng.choice(ways)
        if register is ways[-1][0]:
            with register(hook):
                return self.step(rng)
        self.hooks.append(register(hook))

    def unhook(self, rng):
        while self.hooks:
            self.hooks.pop().remove()

    def switch_mode(self, rng):
        rng.choice([self.model, self.model, self.pick(rng)]).train(rng.random() < 0.4)

    def steer(self, rng):
        for block in self.blocks():
            block.flag, block.level = rng.random() < 0.5, rng.choice([0, 0, 1, 2])

    def change_a_norm(self, rng):
        norm = self.pick(rng, nn.BatchNorm2d)
        weight = nn.Parameter(torch.rand(4, dtype=torch.float64) + 0.5, requires_grad=rng.random() < 0.7)
        changes = {"eps": 0.2, "momentum": 0.5, "weight": weight, "running_var": weight.detach() + 1}
        setattr(norm, *rng.choice([*changes.items()]))

    def edit(self, rng):
        new = rng.choice([nn.ReLU, nn.SiLU, nn.Identity, nn.Softplus])()
        if self.blocks() and rng.random() < 0.5:
            setattr(rng.choice(self.blocks()), rng.choice(["act", "skip"]), new)
        else:
            members = self.pick(rng, nn.Sequential)
            members.insert(rng.randint(0, len(members)), new)

    def copy(self, rng):
        self.unhook(rng)
        torch.save(self.model, file := io.BytesIO())
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        self.model = rng.choice([loaded, copy.deepcopy(self.model)])

    def compile(self, rng):
        torch.compiler.reset()
        return self.step(rng, torch.compile(self.model, backend="aot_eager"))

    def act(self, action, seed):
        torch.manual_seed(seed)
        self.forget()
        result = getattr(self, action)(random.Random(seed))
        grads, buffers = [one.grad for one in self.model.parameters()], [*self.model.buffers()]
        return {"result": result, "seen": self.logs(), "grads": grads, "buffers": buffers}

    def logs(self):
        return [self.seen, *(block.seen for block in self.blocks())]

    def forget(self):
        self.model.zero_grad()
        for log in self.logs():
            log.clear()


ACTIONS = ["step"] * 6 + ["infer", "recompute", "switch_mode"] * 2
ACTIONS += ["call_a_part", "differentiate_twice", "lend_weights", "patch", "stop_early", "hook", "unhook"]
ACTIONS += ["steer", "change_a_norm", "edit", "copy"]


def run(seed, length, compiles=False, backend="auto"):
    """Raises at the first difference. Counts the actions, and the layers' calls that were folded.

    An action is dropped if the stock model raises, as it does on some changes in place.
    """
    rng, build = random.Random(seed), module_from(source(seed)).build
    torch.manual_seed(seed)
    stock = build().double()
    with torch.no_grad():
        for parameter in stock.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
    users = User(stock), User(ls.swap_layers(copy.deepcopy(stock), "fast", backend=backend))
    actions, counts = rng.choices(ACTIONS, k=length), Counter()
    if compiles:
        actions[rng.randrange(min(length, 4))] = "compile"
    for at, action in enumerate(actions):
        try:
            # Saved-tensor hooks and compilers hide a change in place that makes the stock gradient wrong.
            if action in ("recompute", "compile"):
                users[0].forget()
                twin = User(copy.deepcopy(users[0].model))
                with twin.steady() if action == "recompute" else contextlib.nullcontext():
                    for batch in range(4):
                        twin.step(random.Random(batch))
            expected = users[0].act(action, seed + at)
        except (RuntimeError, ValueError):
            users[1].model.load_state_dict(users[0].model.state_dict())
            counts["dropped"] += 1
            continue
        before = folded_calls(users[1].model)
        try:
            assert_close(users[1].act(action, seed + at), expected, equal_nan=True)
        except Exception as error:
            error.add_note(f"in program {seed}, after {', '.join(actions[: at + 1])}")
            raise
        folded = max(folded_calls(users[1].model) - before, 0)
        counts.update(actions=1, compiled=int(action == "compile"), folded=folded)
    return counts


def folded_calls(model):
    """A lower bound, from the layers whose last call was folded."""
    return sum(row.calls for row in ls.report(model) if "+" in row.formula and not row.reason)
