"""Both directions of a layer as one call, so that a GPU can run them side by side.

A *paired* call has the operands of one direction, and a `twin` of each that the other does not share. Each
output holds both directions' along axis 1. Any other call is its own only direction here.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from layerswap.ir import Ref, Role
from layerswap.programs.call import Call, P, Tensors
from layerswap.programs.stages import Stages, Value

T = TypeVar("T")
_TWIN = " reverse"  # no formula can declare a name with a space


def twin(name: str) -> str:
    return name + _TWIN


def paired(first: Tensors, second: Tensors) -> Tensors:
    """They share `x`. Add what else they share afterwards."""
    return {**first, **{twin(name): tensor for name, tensor in second.items() if name != "x"}}


def is_paired(call: Call) -> bool:
    return twin("h") in call.tensors


def operand_names(call: Call) -> list[dict[str, str]]:
    """For each direction, the name that each of its operands has in `call`."""
    first = {name: name for name in call.tensors if not name.endswith(_TWIN)}
    second = {name: twin(name) if twin(name) in call.tensors else name for name in first}
    return [first, second] if is_paired(call) else [first]


def calls_of(call: Call[P]) -> list[Call[P]]:
    if not is_paired(call):
        return [call]
    first, second = ({own: call.tensors[name] for own, name in one.items()} for one in operand_names(call))
    turned = call.geometry._replace(reverse=not call.geometry.reverse)
    return [call._replace(tensors=first), call._replace(tensors=second, geometry=turned)]


def needs_of(call: Call, needs: Collection[str]) -> list[list[str]]:
    return [[own for own, name in one.items() if name in needs] for one in operand_names(call)]


def stages_of(stages: Stages) -> list[Stages]:
    """For launch code that knows of one direction only."""
    if not is_paired(stages.call):
        return [stages]
    found = []
    for at, call in enumerate(calls_of(stages.call)):
        examples, inputs = {}, {}
        for ref in (ref for ref in stages.inputs if not ref.name.endswith(_TWIN)):
            other = ref._replace(name=twin(ref.name))
            source = other if at and other in stages.inputs else ref
            example, value = stages.examples[source], stages.inputs[source]
            if ref.role is Role.GRADIENT:
                example, value = _half(example, at), stages.add(_half, value, at)
            examples[ref], inputs[ref] = example, value
        found.append(stages.part(call, examples, inputs))
    return found


def _half(output: Tensor, at: int) -> Tensor:
    return output.chunk(2, 1)[at]


def joined_outputs(stages: Stages, each: Sequence[dict[str, Value]]) -> dict[str, Value]:
    if len(each) == 1:
        return each[0]
    return {name: stages.add(torch.cat, [own[name] for own in each], 1) for name in each[0]}


def joined_saved(each: Sequence[Mapping[Ref, T]]) -> dict[Ref, T]:
    return {
        ref._replace(name=twin(ref.name)) if at else ref: value
        for at, own in enumerate(each)
        for ref, value in own.items()
    }


def joined_gradients(
    stages: Stages, needs: Collection[str], each: Sequence[Mapping[str, Value]]
) -> dict[str, Value]:
    """That of a shared operand is the sum of both directions'."""
    found: dict[str, Value] = {}
    for names, grads in zip(operand_names(stages.call), each, strict=True):
        for own, name in names.items():
            if name in needs:
                found[name] = stages.add(torch.add, found[name], grads[own]) if name in found else grads[own]
    return found
