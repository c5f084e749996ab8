"""What the branches of a `forward` depend on, read from its bytecode.

A folded layer reads its input late, and notices a change in between by the tensor's version. Inference mode
keeps no versions, so there the `forward` must be known to take the path that the plan saw.
"""

from __future__ import annotations

import dis
from collections.abc import Iterator, Sequence
from types import CodeType

from torch import Tensor, nn

from layerswap.layers.reach import reach_of

_PLAIN = (bool, int, float, str, type(None))
_NEUTRAL = {"LOAD_CONST", "LOAD_SMALL_INT", "COMPARE_OP", "IS_OP", "TO_BOOL", "UNARY_NOT", "EXTENDED_ARG"}
_OTHER = ""  # a condition on anything but the module's own attributes


def steering(module: nn.Module) -> list[str] | None:
    """The attributes that choose the path through `forward`. None if more may, such as an argument."""
    names = {name for function in reach_of(module).functions for name in _conditions(function.__code__)}
    own = {**vars(module), **module._parameters, **module._buffers, **module._modules}  # and no property
    is_known = all(isinstance(own.get(name, ...), (*_PLAIN, Tensor, nn.Module)) for name in names)
    return sorted(names - {"training"}) if is_known else None


def state_of(module: nn.Module, name: str) -> object:
    """All that a branch can tell of an attribute."""
    value = getattr(module, name, None)
    return value if isinstance(value, _PLAIN) else ...


def _conditions(code: CodeType) -> Iterator[str]:
    instructions = list(dis.get_instructions(code))
    for at, instruction in enumerate(instructions):
        if instruction.opname == "FOR_ITER":
            yield _OTHER
        elif "JUMP" in instruction.opname and "_IF_" in instruction.opname:
            yield from _read_by_last_value(instructions[:at])
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _conditions(constant)


def _read_by_last_value(instructions: Sequence[dis.Instruction]) -> Iterator[str]:
    """Walk back over the expression whose value is on top of the stack."""
    depth = 0
    for at in reversed(range(len(instructions))):
        one = instructions[at]
        if one.opname == "LOAD_ATTR":
            yield one.argval if instructions[at - 1].argval == "self" else _OTHER
        elif one.opname not in _NEUTRAL and one.argval != "self":
            yield _OTHER
        depth += dis.stack_effect(one.opcode, one.arg)
        if depth > 0:
            return
