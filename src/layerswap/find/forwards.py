"""The stock functions that a module's own `forward` calls. Only code that can reach one is traced."""

from __future__ import annotations

from dataclasses import replace

from torch import nn

from layerswap import layers
from layerswap.find.calls import FunctionCall
from layerswap.find.candidate import Candidate
from layerswap.find.inventory import Inventory
from layerswap.find.trace import Trace, paths
from layerswap.layers.calls import CALLABLE
from layerswap.layers.extras import template_of
from layerswap.layers.kind import LayerKind
from layerswap.layers.reach import Reach, reach_of
from layerswap.layers.site import CallSite

_CURE = "have it call super().forward"
_COMPUTED = (
    "its weight is not one of the module's tensors, nor computed from them alone; "
    "keep it in a parameter or buffer"
)


def search(inventory: Inventory, host: Candidate) -> None:
    reach = reach_of(host.module)
    if not reach.defined:
        return
    is_subclass = host.kind and not LayerKind.named(host.kind).keeps_forward
    if is_subclass and host.kind not in CALLABLE:
        if host.kind in reach.kinds or "super" not in reach.names:
            host.refusal = f"its forward goes around the stock layer's; {_CURE}"
        return
    for kind in sorted(reach.kinds - CALLABLE.keys()):
        stock = next(iter(LayerKind.named(kind).layers)).__name__
        inventory.add_doubt(
            host, kind, kind, f"torch's {stock} function is called directly; call an nn.{stock} instead"
        )
    kinds = reach.kinds & CALLABLE.keys()
    seen = _seen_in_trial(inventory, host)
    if not (kinds or seen or is_subclass):
        return

    modes = [list(paths(host.module, training=training)) for training in (True, False)]
    traces = [trace for traces in modes for trace in traces]
    for call in [*seen, *(call for trace in traces for call in trace.calls)]:
        _place(inventory, host, call)
    if is_subclass:
        _judge_subclass(host, reach, traces)
    is_traced = all(any(trace.finished for trace in traces) for traces in modes)
    if not (is_traced or inventory.was_visited(host) or isinstance(host.module, nn.modules.conv._ConvNd)):
        for kind in sorted(kinds):
            _doubt_untraced(inventory, host, kind)


def _seen_in_trial(inventory: Inventory, host: Candidate) -> list[FunctionCall]:
    """The calls that the trial saw `host` make, with their origins named from the host."""
    seen = []
    prefix = f"{host.name}." if host.name else ""
    for call in inventory.trial.calls.get(host.name, ()) if inventory.trial else ():
        inside = tuple(name.removeprefix(prefix) for name in call.origins or () if name.startswith(prefix))
        seen.append(replace(call, origins=inside or None) if call.origins else call)
    return seen


def _judge_subclass(host: Candidate, reach: Reach, traces: list[Trace]) -> None:
    """A subclass gets the formula through the stock layer's methods or by interception, or is refused."""
    delegates = host.kind in reach.kinds or "super" in reach.names or ("_conv_forward",) in reach.attributes
    # Unlike a norm's, a convolution's stock forward leads to the formula however it is called.
    delegates = delegates or (not LayerKind.named(str(host.kind)).hooks_forward and "forward" in reach.names)
    bypasses = [trace for trace in traces if trace.finished and not trace.calls]
    if not delegates or not all(trace.guessed for trace in bypasses):
        host.refusal = f"its forward reaches neither the stock layer's nor the stock function; {_CURE}"
    elif host.kind in reach.kinds or bypasses:  # a branch that does the maths by hand is warned of if it runs
        host.hosts.add(host.module)


def _doubt_untraced(inventory: Inventory, host: Candidate, kind: str) -> None:
    for module in host.module.modules():
        found = inventory.modules[module]
        if found.kind == kind and (host.module in found.hosts or isinstance(module, CallSite)):
            return  # that is what the code is for
    reason = f"the forward may make {kind} calls, but does not trace; give example_inputs"
    inventory.add_doubt(host, kind, CALLABLE[kind].label, reason)


def _place(inventory: Inventory, host: Candidate, call: FunctionCall) -> None:
    """Give a call to the layer whose weights it takes, or to a site."""
    module = host.module
    owners = [inventory.owner(host, origin)[1] for origin in call.origins or ()]
    if call.on_weights and all(layer.kind != call.kind for layer in owners):
        inventory.add_call_on_weights(host, call)
        return
    if call.origins is None:
        if host.kind != call.kind:
            inventory.add_doubt(host, call.kind, call.function, _COMPUTED)
        return
    for layer in owners or [host]:
        if layer.kind == call.kind:
            if layer is not host:
                layer.hosts.add(module)
            return
    known = [c.anchors for c in module.children() if isinstance(c, CallSite) and c.kind == call.kind]
    known += [
        one.site.call.origins or () for one in inventory.calls[module] if one.site and one.kind == call.kind
    ]
    if not any(anchors == call.origins or set(anchors) & set(call.origins) for anchors in known):
        found = inventory.add_site(host, call)
        if not call.origins and any(
            _may_call_without_tensors(m, call.kind) for m in list(module.modules())[1:]
        ):
            found.refusal = "it has no tensors to tell it from a norm inside; give it a weight or statistics"


def _may_call_without_tensors(module: nn.Module, kind: str) -> bool:
    calls = kind in (layers.kind_of(module), *reach_of(module).kinds) and not isinstance(module, CallSite)
    return calls and CALLABLE[kind].may_lack_tensors and not template_of(module).numel()
