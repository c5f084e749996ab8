"""Which layer feeds which: the traces of single modules, joined into one flow of data."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from torch import fx, nn

from layerswap.find.calls import join
from layerswap.find.trace import trace

_SHAPE_ONLY = {"size", "dim", "numel", "getattr", "sym_size", "_assert", "_assert_tensor_metadata"}


@dataclass(eq=False)
class Step:
    """One call of a leaf module or of a function."""

    name: str
    types: tuple[str, ...]
    users: list[Step] = field(default_factory=list, repr=False)


Span = tuple[list[Step], list[Step]]  # the steps that something reads, and those that make its result


def function_name(node: fx.Node) -> str:
    """`relu` for `F.relu`, `x.relu_()` and `aten.relu.default` alike."""
    name = node.target if isinstance(node.target, str) else node.target.__name__
    name = name.partition(".")[0].strip("_")
    return "add" if name == "iadd" else name


class Flow:
    """Traces nothing until a rule asks for a neighbour."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def after(self, keys: Iterable[object]) -> list[Step]:
        return [step for key in keys for inputs, _ in self._spans[key] for step in inputs]

    def before(self, keys: Iterable[object]) -> list[Step]:
        return [user for key in keys for _, made in self._spans[key] for step in made for user in step.users]

    @cached_property
    def _spans(self) -> dict[object, list[Span]]:
        joiner = _Joiner(self._model)
        # What no trace reached is followed on its own, so neighbours inside it are still known.
        for module in joiner.names:
            if module not in joiner.spans:
                joiner.follow(module, [])
        return joiner.spans


class _Joiner:
    def __init__(self, model: nn.Module) -> None:
        self.names = {module: name for name, module in model.named_modules()}
        self.spans: dict[object, list[Span]] = defaultdict(list)
        self.open: set[nn.Module] = set()

    def follow(self, module: nn.Module, inputs: list[list[Step]]) -> list[Step]:
        read = [step for steps in inputs for step in steps]
        made = read if type(module) is nn.Identity else None
        has_steps = module._modules.keys() - {"parametrizations"} or not _is_stock(module)
        if made is None and has_steps and module not in self.open:
            self.open.add(module)
            made = self._inside(module, inputs)
            self.open.remove(module)
        if made is None:
            made = [self._module_step(module, read)]
        self.spans[module].append((read, made))
        return made

    def _inside(self, module: nn.Module, inputs: list[list[Step]]) -> list[Step] | None:
        """Follow the forward. None if the module is best taken as one step."""
        found = trace(module)
        calls = {call.node: call for call in found.calls}
        if not (calls or module._modules or isinstance(module, fx.GraphModule)):
            return None
        values: dict[fx.Node, list[Step]] = {}
        arguments = iter(inputs)
        for node in found.graph.nodes:
            read = [step for source in node.all_input_nodes for step in values[source]]
            if node.op == "output":
                return read
            if node.op == "placeholder":
                values[node] = next(arguments, [])
            elif node.op == "call_module":
                child = module.get_submodule(node.target)
                values[node] = self.follow(child, [values[source] for source in node.all_input_nodes])
            elif node.op == "get_attr" or function_name(node) in _SHAPE_ONLY:
                values[node] = []
            elif node.target is operator.getitem:
                values[node] = read
            else:
                origins = (calls[node].origins or [""]) if node in calls else []
                values[node] = [self._function_step(module, node, read, list(origins))]
        return None

    def _function_step(self, module: nn.Module, node: fx.Node, read: list[Step], origins: list[str]) -> Step:
        name, types = join(self.names[module], node.name), (function_name(node),)
        keys: list[object] = [node, *((module, origin) for origin in origins)]
        step = Step(name, types)
        if origins:  # the call stands for the layer whose weights it takes
            owner = module.get_submodule(origins[0].rpartition(".")[0])
            step = Step(self.names[owner], (*_class_names(owner), *types))
            keys.append(owner)
        elif stack := node.meta.get("nn_module_stack"):  # torch.export notes which layer a node came from
            path, cls = list(stack.values())[-1]
            if str(cls).startswith("torch.nn.modules."):
                step = Step(join(self.names[module], path), (cls.rpartition(".")[2], *types))
        for key in keys:
            self.spans[key].append((read, [step]))
        return _link(step, read)

    def _module_step(self, module: nn.Module, read: list[Step]) -> Step:
        return _link(Step(self.names[module], _class_names(module)), read)


def _is_stock(module: nn.Module) -> bool:
    home = getattr(type(module).forward, "__module__", "")
    return home.startswith(("torch.nn.", "layerswap."))


def _class_names(module: nn.Module) -> tuple[str, ...]:
    return tuple(cls.__name__ for cls in type(module).__mro__)


def _link(step: Step, read: list[Step]) -> Step:
    for source in read:
        source.users.append(step)
    return step
