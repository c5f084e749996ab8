"""The text of a rule file, without the traces of editors and of pasting."""

from __future__ import annotations

import json
import re
from pathlib import Path

from layerswap.errors import RuleError
from layerswap.text import printable

MAX_BYTES = 256 * 1024


def clean_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise RuleError(printable(f"cannot read the rule file {path}: {reason}")) from None
    if len(raw) > MAX_BYTES:
        raise RuleError(printable(f"{path}: a rule file may hold at most {MAX_BYTES // 1024} KiB"))
    # Bytes of another encoding do no harm in a comment; the reader refuses them in a value.
    text = raw.decode(json.detect_encoding(raw), errors="replace")
    text = re.sub(r"\r\n?", "\n", text).replace("\ufeff", "").replace("\xa0", " ").rstrip("\x1a")
    # Code fences pasted from a page, and the // comments of editors' JSON; line numbers stay.
    text = re.sub(r"(?m)^(```\w*[ \t]*|[ \t]*//.*)$", "", text)
    if text.lstrip().startswith(("{", "[")):
        return text.replace("\t", " ")
    # PyYAML refuses tabs almost everywhere, but only those that indent are ambiguous.
    return "\n".join(map(_keep_only_indenting_tabs, text.split("\n")))


def _keep_only_indenting_tabs(line: str) -> str:
    content = line.lstrip(" \t")
    indent = "" if content[:1] in ("", "#") else line.removesuffix(content)
    return indent + content.replace("\t", " ")
