"""The pass over a model. Only modules whose code can reach a stock function are traced."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import fx, nn

from layerswap import layers
from layerswap.find import graphs, lookalikes
from layerswap.find.candidate import Candidate, Site
from layerswap.find.flow import Flow
from layerswap.find.trace import trace
from layerswap.find.trial import Trial
from layerswap.find.watch import Call, join
from layerswap.formula import Kind
from layerswap.layers.reach import method_reach, methods, reach_of, users_class
from layerswap.layers.site import CallSite

_OWN_MATHS = "reaches neither the stock layer's forward nor the stock function"
_ABOUT_A_TENSOR = {"dtype", "device", "shape", "size", "ndim", "dim", "requires_grad", "is_cuda"}


def find(model: nn.Module, trial: Trial | None = None) -> list[Candidate]:
    """Every module of `model` and every functional call site, in the model's order. Changes nothing."""
    return _Search(model, trial).run()


class _Search:
    def __init__(self, model: nn.Module, trial: Trial | None) -> None:
        self.model, self.trial, self.flow = model, trial, Flow(model)
        self.modules: dict[nn.Module, Candidate] = {}
        self.calls: dict[nn.Module, list[Candidate]] = {}  # by the module that makes them

    def run(self) -> list[Candidate]:
        for name, module in self.model.named_modules(remove_duplicate=False):
            if module in self.modules:
                self.modules[module].aliases.append(name)
            else:
                self.modules[module] = self._describe(name, module)
                self.calls[module] = []
        for module, host in self.modules.items():
            if isinstance(module, fx.GraphModule):
                self._search_graph(host)
            elif lookalikes.is_quantised(module) and host.refusal:
                self._refuse_inside(host)
            elif not isinstance(module, torch.jit.ScriptModule | CallSite) and not host.refusal:
                self._search_code(host)
        for host in self.modules.values():
            self._check_use(host)
        return [one for module, host in self.modules.items() for one in (host, *self.calls[module])]

    def _describe(self, name: str, module: nn.Module) -> Candidate:
        label = getattr(module, "original_name", None) if isinstance(module, torch.jit.ScriptModule) else None
        found = Candidate(name, layers.kind_of(module), module, label or type(module).__name__, self.flow)
        if isinstance(module, CallSite):
            found.kind = module.kind
        elif unswappable := lookalikes.unswappable(module):
            found.kind, found.refusal = unswappable
        elif found.kind and "forward" in vars(module):
            found.refusal = "its forward was replaced on the instance; swap before that is done"
        return found

    def _refuse_inside(self, host: Candidate) -> None:
        for inner in host.module.modules():
            self.modules[inner].refusal = host.refusal

    def _search_code(self, host: Candidate) -> None:
        module = host.module
        reach = reach_of(module)
        overrides = host.kind is not None and reach.defined
        seen = self._seen_in_trial(host) if reach.defined else []
        if module._modules:
            self._read_uses_of_children(host)
        if not (reach.kinds or overrides or seen):
            return
        if host.kind == "lstm" or "lstm" in reach.kinds:
            self._judge_lstm_code(host)
            if host.kind or not reach.kinds - {"lstm"}:
                return
        traces = [trace(module, training=training) for training in (True, False)]
        for call in [*seen, *(call for found in traces for call in found.calls)]:
            self._place(host, call)
        if host.kind in reach.kinds:
            host.hosts.add(module)
        elif overrides and not host.hosts:
            delegates = "super" in reach.names or ("_conv_forward",) in reach.attributes
            bypassed = any(t.finished and not t.guessed and not t.calls for t in traces)
            delegates = delegates or (host.kind == "depthwise_conv" and "forward" in reach.names)
            if bypassed or not delegates:
                host.refusal = f"its forward {_OWN_MATHS}; have it call super().forward"
        if not (all(t.finished for t in traces) or self._was_visited(host)):
            self._doubt_untraced(host, reach.kinds - {"lstm"})

    def _seen_in_trial(self, host: Candidate) -> list[Call]:
        """The calls that the trial saw `host` make, with their origins named from the host."""
        seen = []
        prefix = f"{host.name}." if host.name else ""
        for call in self.trial.calls.get(host.name, ()) if self.trial else ():
            inside = tuple(
                name.removeprefix(prefix) for name in call.origins or () if name.startswith(prefix)
            )
            seen.append(replace(call, origins=(inside or None) if call.origins else call.origins))
        return seen

    def _read_uses_of_children(self, host: Candidate) -> None:
        """From the code alone, as no trace covers every path: does it take a layer's weights for itself?"""
        module, cls = host.module, users_class(host.module)
        has_layers = any(self.modules[child].kind for child in module.children())
        reaches = [reach_of(module), *(method_reach(cls, name) for name in methods(cls) if has_layers)]
        named = {path for reach in reaches for path in reach.attributes}
        for reach in reaches:
            for path in reach.attributes if reach.kinds else ():
                for layer in self._layers_along(module, path):
                    if layer.kind in reach.kinds - {"lstm"}:
                        layer.hosts.add(module)
        for path in reaches[0].attributes:
            reads = [depth for depth, name in enumerate(path) if name.startswith(("weight", "running_"))]
            if not reads or not reads[0] or _ABOUT_A_TENSOR & set(path[reads[0] + 1 :][:1]):
                continue
            path = path[: reads[0]]
            called = any(path[:depth] in named for depth in range(1, len(path) + 1))
            called = called or bool({(*path, "forward"), (*path, "_conv_forward")} & named)
            for layer in self._layers_along(module, path):
                if layer.module is module or not layer.kind:
                    continue
                if not (called or layer.hosts or layer.aliases or self._was_visited(layer)):
                    layer.refusal = _bypass(host)
                elif (
                    layer.kind != "lstm"
                ):  # the code may get to a stock function in a way that cannot be read
                    layer.hosts.add(module)

    def _was_visited(self, found: Candidate) -> bool:
        return self.trial is not None and found.name in self.trial.visits

    def _layers_along(self, module: nn.Module, path: tuple[str, ...]) -> list[Candidate]:
        for name in path:
            if module._modules.get(name) is None:
                break
            module = module._modules[name]  # type: ignore[assignment]
        else:
            path = ()
        holds_many = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential) and not path
        return [self.modules[inner] for inner in (module.modules() if holds_many else [module])]

    def _judge_lstm_code(self, host: Candidate) -> None:
        reach = reach_of(host.module)
        if host.kind != "lstm":
            self._note(
                host, "lstm", "lstm", "torch's LSTM function is called directly; call an nn.LSTM instead"
            )
        elif "lstm" in reach.kinds or "super" not in reach.names:
            host.refusal = "its forward goes around the stock layer's; have it call super().forward"

    def _doubt_untraced(self, host: Candidate, kinds: set[Kind]) -> None:
        if isinstance(host.module, nn.modules.conv._ConvNd):
            return
        for kind in sorted(kinds):
            known = [*self.calls[host.module], *(self.modules[inner] for inner in host.module.modules())]
            if not any(
                one.kind == kind
                and (one.site or one.doubt or host.module in one.hosts or isinstance(one.module, CallSite))
                for one in known
            ):
                function = "batch_norm" if kind == "batch_norm" else "conv"
                reason = f"the forward may make a {kind} call, but does not trace; give example_inputs"
                self._note(host, kind, function, reason)

    def _place(self, host: Candidate, call: Call) -> None:
        """Give a call to the layer whose weights it takes, or to a site."""
        module = host.module
        if call.on_weights:
            self._note(
                host, call.kind, call.function, "it works on a weight, not on activations", harmless=True
            )
            return
        if call.origins is None:
            reason = "its weight is not one of the module's tensors, nor computed from them alone"
            if host.kind == call.kind:
                host.refusal = f"{reason}; have its forward call super().forward"
            else:
                self._note(host, call.kind, call.function, f"{reason}; keep it in a parameter or buffer")
            return
        for origin in call.origins or [""]:
            layer = self.modules[module.get_submodule(_owner(origin))]
            if layer.kind == call.kind:
                if call.kind in reach_of(module).kinds or layer is not host:  # else it came through super()
                    layer.hosts.add(module)
                return
        swapped = [child.anchors for child in module.children() if isinstance(child, CallSite)]
        planned = [one.site.call.origins or () for one in self.calls[module] if one.site]
        if any(anchors == call.origins or set(anchors) & set(call.origins) for anchors in swapped + planned):
            return
        found = self._add_site(host, call, self._free_name(host, call.function))
        if not call.origins and any(map(_is_weightless_norm, list(module.modules())[1:])):
            found.refusal = "it has no tensors to tell it from a norm inside; give it a weight or statistics"

    def _search_graph(self, host: Candidate) -> None:
        module = host.module
        sites: dict[object, Candidate] = {}
        for call in graphs.graph_calls(module):
            assert call.node is not None
            key = (call.node.target, call.origins) if call.origins else call.node
            if call.on_weights:
                self._place(host, call)
            elif call.kind == "depthwise_conv" and "kernel_size" not in call.attributes:
                reason = "the graph does not give the shape of its weight; swap the model before tracing it"
                self._note(host, call.kind, call.function, reason)
            else:
                if key not in sites:
                    sites[key] = self._add_graph_site(host, call)
                sites[key].site.nodes.append(call.node)  # type: ignore[union-attr]
        for node in module.graph.nodes:
            if node.op == "call_function" and node.target in graphs.LSTM_OPS:
                self._add_lstm_node(host, node)

    def _add_graph_site(self, host: Candidate, call: Call) -> Candidate:
        owner = _owner(call.origins[0]) if call.origins else ""
        former = self.modules[host.module.get_submodule(owner)]
        if graphs.is_container(host.module, owner) and not former.claimed:
            former.claimed = True
            return self._add_site(host, call, owner)
        found = self._add_site(host, call, self._free_name(host, call.function))
        found.aliases.append(former.name)
        return found

    def _add_lstm_node(self, host: Candidate, node: fx.Node) -> None:
        lifted = graphs.lifted_lstm(host.module, node)
        if lifted is None:
            reason = "its input is packed or its weights are computed; swap the model before exporting it"
            found = self._note(host, "lstm", "lstm", reason)
            found.refusal, found.doubt = reason, None
            return
        path, layer = lifted
        former = self.modules[host.module.get_submodule(path)]
        if not former.claimed:
            former.claimed = True
            found = Candidate(former.name, "lstm", layer, type(layer).__name__, self.flow)
            found.lifted = (host.module, path, [])
            self.calls[host.module].append(found)
        next(one for one in self.calls[host.module] if one.name == former.name).lifted[2].append(node)  # type: ignore[index]

    def _add_site(self, host: Candidate, call: Call, path: str) -> Candidate:
        found = Candidate(join(host.name, path), call.kind, _likeness(call), f"{call.function}()", self.flow)
        found.site = Site(host.module, path, call)
        if call.node is None or not isinstance(host.module, fx.GraphModule):
            found.aliases = [host.name, *host.aliases]
        self.calls[host.module].append(found)
        return found

    def _note(
        self, host: Candidate, kind: Kind, function: str, reason: str, harmless: bool = False
    ) -> Candidate:
        for found in self.calls[host.module]:
            if found.kind == kind and reason in (found.doubt, found.refusal):
                return found
        name = join(host.name, self._free_name(host, function))
        found = Candidate(
            name, kind, None, f"{function}()", self.flow, [host.name], doubt=reason, harmless=harmless
        )
        self.calls[host.module].append(found)
        return found

    def _free_name(self, host: Candidate, function: str) -> str:
        taken = {one.name for one in self.calls[host.module]}
        name, number = f"{function.strip('_')}_call", 0
        while hasattr(host.module, name) or join(host.name, name) in taken:
            number += 1
            name = f"{function.strip('_')}_call_{number}"
        return name

    def _check_use(self, found: Candidate) -> None:
        module = found.module
        if (
            found.kind
            and not (found.hosts or found.refusal)
            and self.trial
            and not isinstance(module, CallSite)
        ):
            used = any(join(found.name, name) in self.trial.used for name in module._parameters)
            if used and found.name not in self.trial.visits and not self._forward_is_named(found):
                found.refusal = _bypass(None)
        makes_calls = self.calls[module] or any(isinstance(child, CallSite) for child in module.children())
        if not (found.kind or found.claimed or makes_calls) and (
            doubt := lookalikes.resembles_a_layer(module)
        ):
            found.kind, found.doubt = doubt

    def _forward_is_named(self, found: Candidate) -> bool:
        """`layer.forward(x)` runs the formula, but passes the hooks by which the trial sees a call."""
        parent, _, name = found.name.rpartition(".")
        reach = reach_of(self.model.get_submodule(parent))
        return bool(
            {"forward", "_conv_forward"} & {*reach.names, *(p[-1] for p in reach.attributes if p[0] == name)}
        )


def _bypass(host: Candidate | None) -> str:
    who = host.label if host else "the model"
    return f"{who} reads its weights but never calls it, nor the stock function; have it call the layer"


def _owner(origin: str) -> str:
    """The path of the module that owns the tensor at `origin`."""
    if "parametrizations" in (parts := origin.split(".")):
        return ".".join(parts[: parts.index("parametrizations")])
    return ".".join(parts[:-1])


def _is_weightless_norm(module: nn.Module) -> bool:
    is_norm = layers.kind_of(module) == "batch_norm" or "batch_norm" in reach_of(module).kinds
    return is_norm and not [*module.parameters(), *module.buffers()]


def _likeness(call: Call) -> Any:
    """An empty stock layer of the class that a call resembles, for `type:` in a rule."""
    x, rank = call.arguments["input"], len(call.attributes.get("kernel_size", ()))
    cls = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}.get(rank)
    if call.kind == "batch_norm" and isinstance(x, torch.Tensor):
        cls = {4: nn.BatchNorm2d, 5: nn.BatchNorm3d}.get(x.dim(), nn.BatchNorm1d)  # type: ignore[assignment]
    if cls is None:
        return None
    layer = object.__new__(cls)
    nn.Module.__init__(layer)
    return layer
