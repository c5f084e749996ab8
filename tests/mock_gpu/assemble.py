"""Turn PTX statements into the instructions of native/machine.h."""

import ctypes
import re
from collections import defaultdict
from typing import NamedTuple

SPECIAL = [
    "%tid.x",
    "%laneid",
    "%ntid.x",
    *(f"%{name}.{axis}" for name in ("ctaid", "nctaid") for axis in "xyz"),
]

# Hints and promises that change no value on a machine that does one thing at a time.
_IGNORED = re.compile(
    r"sync|aligned|uni|approx|rn|rni|row|col|cta|gpu|relaxed|acq_rel|release|volatile|nc|c[ags]|L[12]::\w+|[vx]\d|m8n8"
)
_FLOAT_MODES = {"ftz": 0x8040, "rm": 0x2000, "rp": 0x4000, "rz": 0x6000}  # as MXCSR has them
_FLOAT_MODES |= {f"{mode}i": _FLOAT_MODES[mode] for mode in ("rm", "rp", "rz")}
_NO_EFFECT = ("createpolicy", "fence", "membar", "wgmma.fence", "wgmma.commit_group", "wgmma.wait_group")
_UNTYPED = ("mov", "selp", "and", "or", "xor", "not")
_EXACT_IN_FLOAT32 = ("add", "sub", "mul", "neg", "abs", "min", "max", "setp")  # rounding twice does no harm


class UnknownInstruction(BaseException):
    """Not an Exception, which the product would take for a kernel that fails, and work around."""


class Instruction(NamedTuple):
    name: str
    operands: list[str]
    immediate: int | str = 0  # an offset, or a label
    float_mode: int = 0


def _listed(operand):
    return [name.strip() for name in operand.strip("{}").split(",")]


def _address(operand):
    base, _, offset = operand.strip("[] ").partition("+")
    return base.strip(), int(offset or "0", 0)


def _lower(opcode, operands):
    """The instructions for one statement. `%temp` names are free for their use."""
    modifiers = opcode.replace("::cta", "").split(".")
    operands = operands[:-1] if "L2::cache_hint" in modifiers else operands  # the last is the policy
    mode = sum(_FLOAT_MODES.get(word, 0) for word in modifiers)
    words = [word for word in modifiers if word not in _FLOAT_MODES and not _IGNORED.fullmatch(word)]
    words = [re.sub(r"^b(\d+)$", r"u\1", word) for word in words]
    head, name, flat = words[0], ".".join(words), [one for operand in operands for one in _listed(operand)]

    if name.startswith(_NO_EFFECT):
        return []
    if head == "bra":
        return [Instruction("bra", [], operands[0])]
    if head in ("bar", "barrier") and ("warp" in words or operands == ["0"]):
        return [Instruction("bar.warp" if "warp" in words else "bar", [])]
    if head in ("ld", "st", "atom", "ldmatrix", "stmatrix"):
        return _lower_access(words, operands)
    if name == "cp.async.shared.global":
        sums = [Instruction("add.u64", [f"%temp{at}", *map(str, _address(operands[at]))]) for at in (0, 1)]
        return [*sums, Instruction("cp.async", ["%temp0", "%temp1", operands[2], operands[-1]])]
    if name.startswith("wgmma.mma_async"):
        return _lower_wgmma(words, operands)
    if head == "mov" and len(flat) > 2:
        return _lower_packing(int(words[-1][1:]) // (len(flat) - 1), *map(_listed, operands))
    if head in _EXACT_IN_FLOAT32 and re.fullmatch(r"b?f16(x2)?", words[-1]):
        return _lower_narrow(words, *operands)
    if head == "cvt" and "sat" in words:
        return (
            [Instruction(f"saturate.{words[-1]}", flat)]
            if words[-1] == words[-2]
            else [Instruction(name, flat)]
        )
    if head == "cvt" and modifiers[1] in ("rni", "rmi", "rpi", "rzi"):
        whole = Instruction(f"round.{words[-1]}", ["%temp0", flat[1]], 0, mode)
        return [whole, Instruction(name, [flat[0], "%temp0"])]
    if head == "cvta":
        name = "cvta.local" if words[1] == "local" else "mov" if "global" in words else name
    return [Instruction(head if head in _UNTYPED else name, flat, 0, mode)]


def _lower_access(words, operands):
    head = words[0]
    place, values = (operands[0], operands[1:]) if head.startswith("st") else (operands[1], operands[::2])
    (base, offset), values = _address(place), [one for value in values for one in _listed(value)]
    if "param" in words and not offset:
        if head == "st":
            return [Instruction("mov", [base, *values])]
        return [Instruction(f"cvt.s64.{words[-1]}" if words[-1][0] == "s" else "mov", [*values, base])]
    if "matrix" in head:
        words = [word for word in words if word not in ("shared", "u16")]
    elif head != "atom":
        words[-1] = words[-1].replace("f", "u")
    return [Instruction(".".join(words), [base, *values], offset)]


def _lower_wgmma(words, operands):
    d, a, b, adds, scale_a, scale_b, *transposed = operands
    scaled = "" if scale_a == scale_b == "1" else ".negated"
    flags = ["0", "0", *transposed][-2:]
    width = int(re.search(r"n(\d+)", words[2])[1])
    return [
        Instruction(
            f"wgmma.{'.'.join(words[3:])}{scaled}", [*_listed(d), *_listed(a), b, adds, *flags], width
        )
    ]


def _lower_packing(bits, targets, sources):
    """`mov` between a register and its halves or quarters."""
    if len(sources) == 1:
        return [Instruction("shr.u64", [part, sources[0], str(at * bits)]) for at, part in enumerate(targets)]
    parts = [
        Instruction("bfi.u64", ["%temp0", part, "%temp0", str(at * bits), str(bits)])
        for at, part in enumerate(sources)
    ]
    return [*parts, Instruction("mov", [targets[0], "%temp0"])]


def _lower_narrow(words, target, *sources):
    """Arithmetic on one or two 16-bit floats, through float32. A comparison of pairs sets `p|q`."""
    narrow, code = words[-1].removesuffix("x2"), []
    wide = [f"%temp{at}" for at in range(len(sources))]
    results = target.split("|") if words[0] == "setp" else ["%low", "%high"][: 1 + (narrow != words[-1])]
    for half, result in enumerate(results):
        for own, source in zip(wide, sources, strict=True):
            code += (
                Instruction("shr.u32", [own, source, str(16 * half)]),
                Instruction(f"cvt.f32.{narrow}", [own, own]),
            )
        code.append(Instruction(".".join([*words[:-1], "f32"]), [result, *wide]))
    return (
        code if words[0] == "setp" else [*code, Instruction(f"cvt.{words[-1]}.f32", [target, *results[::-1]])]
    )


def _allocate(code, labels):
    """A slot for each register. PTX has thousands, but most live within one basic block and can share."""
    starts, block, blocks, last = set(labels.values()), 0, defaultdict(set), {}
    uses = [[name for name in (*new.operands, guard) if name[:1] == "%"] for new, guard, _ in code]
    for index, names in enumerate(uses):
        block += index in starts or code[index - 1][0].name == "bra"
        for name in names:
            blocks[name].add(block)
            last[name] = index
    lasting = [name for name in blocks if len(blocks[name]) > 1 and name not in SPECIAL]
    slots = {name: slot for slot, name in enumerate([*SPECIAL, *lasting])}
    count = fixed = len(slots)
    free = []
    for index, names in enumerate(uses):
        for name in names:
            if name not in slots:
                slots[name], count = (free.pop(), count) if free else (count, count + 1)
        free += {slots[name] for name in names if last[name] == index and slots[name] >= fixed}
    return slots, count


def assemble(kernel, is_known):
    """The text that `mock_load` reads, and the buffers of the kernel's tables, which must stay alive."""
    code, labels = [], {}
    for statement in kernel.statements:
        if statement.opcode == "label":
            labels[statement.operands[0]] = len(code)
            continue
        operands = [re.sub(r"(?<![\w$])_(?![\w$])", "%unused", operand) for operand in statement.operands]
        for new in _lower(statement.opcode, operands):
            if not is_known(new.name) or any("|" in name or "!" in name for name in new.operands):
                text = f"{statement.opcode} {', '.join(statement.operands)}"
                raise UnknownInstruction(
                    f"the mock GPU cannot run `{text}`, at line {statement.line} of the PTX"
                )
            code.append((new, (statement.guard or "").lstrip("!"), statement))
    code.append((Instruction("ret", []), "", kernel.statements[-1]))

    tables = {name: ctypes.create_string_buffer(data) for name, data in kernel.tables.items()}
    symbols = {"global_smem": 0, **kernel.local, **{name: ctypes.addressof(t) for name, t in tables.items()}}
    slots, registers = _allocate(code, labels)
    named = (name for new, _, _ in code for name in new.operands if name not in slots)
    constants = {name: index for index, name in enumerate(dict.fromkeys([*kernel.parameters, *named]))}
    numbers = constants | {name: len(constants) + slot for name, slot in slots.items()}
    if special := [name for name in slots if "." in name and name not in SPECIAL]:
        raise UnknownInstruction(f"the mock GPU has no register {special[0]}")

    def value(name):
        base, _, offset = name.partition("+")
        if base in symbols or base in kernel.parameters:
            return symbols.get(base, 0) + int(offset or 0)
        return int(re.sub(r"^0[fd]", "0x", name).rstrip("U"), 0) % 2**64

    def counted(items):
        return [len(items), *items]

    rows = [[registers, kernel.local_bytes], counted(kernel.parameters.values())]
    rows.append(counted([value(name) for name in constants]))
    for new, guard, statement in code:
        negated, immediate = (statement.guard or "").startswith("!"), labels.get(new.immediate, new.immediate)
        fields = [new.name, numbers.get(guard, -1), int(negated), new.float_mode, statement.line, immediate]
        rows.append(fields + counted([numbers[name] for name in new.operands]))
    return "\n".join(" ".join(map(str, row)) for row in rows), list(tables.values())
