"""Read the PTX of one kernel into a flat list of statements, with scopes resolved and calls inlined."""

import itertools
import re
from dataclasses import dataclass, field
from typing import NamedTuple

_FUNCTION = re.compile(
    r"\.(?:entry|func)\s+(?:\((?P<result>[^)]*)\))?\s*(?P<name>[\w$]+)\s*\((?P<parameters>[^)]*)\)[^{;]*\{"
)
_TOKEN = re.compile(r"\s*(?:(?P<brace>[{}])|(?P<label>[\w$]+):(?!:)|(?P<statement>[^;]+);)")
_OPERAND = re.compile(r"\s*(\{[^}]*\}|\([^)]*\)|[^,]+)\s*,?")
_NAME = re.compile(r"(?<![\w$.])[%$A-Za-z_][\w$]*(?![\w$.])")
_TABLE = re.compile(r"\.global \.align \d+ \.b8 ([\w$]+)\[(\d+)\](?: = \{([^}]*)\})?")


class Statement(NamedTuple):
    line: int
    opcode: str  # or "label", whose one operand is its name
    operands: list[str]
    guard: str | None = None  # a predicate, perhaps after a "!"


@dataclass
class Kernel:
    parameters: dict[str, int] = field(default_factory=dict)  # each one's bytes
    tables: dict[str, bytes] = field(default_factory=dict)  # constant arrays in global memory
    local: dict[str, int] = field(default_factory=dict)  # the offset of each array in local memory
    local_bytes: int = 0
    statements: list[Statement] = field(default_factory=list)


def parse(text):
    text = re.sub(r"//.*|^[ \t]*\.(loc|file)\b.*", "", text.partition(".section")[0], flags=re.MULTILINE)
    functions = {found["name"]: found for found in _FUNCTION.finditer(text)}
    entry = next(found for found in functions.values() if found[0].startswith(".entry"))
    kernel, serial = Kernel(), itertools.count()
    for bits, name in re.findall(r"\.param \.[a-z](\d+)[^,]* ([\w$]+)", entry["parameters"]):
        kernel.parameters[name] = int(bits) // 8
    for name, size, values in _TABLE.findall(text):
        kernel.tables[name] = bytes(map(int, re.findall(r"\d+", values))).ljust(int(size), b"\0")

    def read(function, arguments, suffix):
        """`suffix` keeps the registers and labels of an inlined function apart from its caller's."""
        scopes, position, line = [arguments], function.end(), text.count("\n", 0, function.end()) + 1

        def resolved(operand):
            def one(found):
                name = found[0]
                private = name + suffix if name[0] in "%$" else name
                return next((scope[name] for scope in reversed(scopes) if name in scope), private)

            return _NAME.sub(one, operand) if suffix or len(scopes) > 1 else operand

        while scopes:
            token = _TOKEN.match(text, position)
            line, position = line + token[0].count("\n"), token.end()
            if token["brace"] == "{":
                scopes.append({})
            elif token["brace"]:
                scopes.pop()
            elif token["label"]:
                kernel.statements.append(Statement(line, "label", [resolved(token["label"])]))
            elif array := re.match(r"\.local .* ([\w$]+)\[(\d+)\]", token["statement"].expandtabs()):
                kernel.local[array[1]] = kernel.local_bytes
                kernel.local_bytes += -(-int(array[2]) // 16) * 16
            elif declared := re.match(r"\.(?:reg|param)\s*\.\w+\s+([^<]*)$", token["statement"]):
                scopes[-1].update({name: f"%scoped{next(serial)}" for name in _NAME.findall(declared[1])})
            elif not token["statement"].startswith((".reg", ".pragma")):
                guard, opcode, rest = re.match(r"(?:@(\S+)\s+)?(\S+)(.*)", token["statement"], re.S).groups()
                operands = [resolved(operand.strip()) for operand in _OPERAND.findall(rest.strip())]
                if operands[:1] == ["__assertfail"]:
                    opcode, operands = "trap", []
                elif opcode.startswith("call"):
                    inline(*operands)
                    continue
                if opcode == "ret" and suffix:
                    opcode, operands = "bra", [f"$return{suffix}"]
                kernel.statements.append(Statement(line, opcode, operands, guard and resolved(guard)))

    def inline(result, name, arguments):
        callee, suffix = functions[name], f"_call{next(serial)}"
        formal = re.findall(r"([\w$]+)\s*(?:,|$)", f"{callee['result']},{callee['parameters']}")
        read(callee, dict(zip(formal, _NAME.findall(result + arguments), strict=True)), suffix)
        kernel.statements.append(Statement(0, "label", [f"$return{suffix}"]))

    read(entry, {}, "")
    return kernel
