"""Load the object that `file.py:attr` or `package.module:attr` names."""

from __future__ import annotations

import hashlib
import importlib
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from layerswap.errors import LayerSwapError
from layerswap.text import printable, suggest

_files: dict[str, ModuleType] = {}


def load_attribute(spec: str, base: Path | None = None) -> object:
    """The object named by `file.py:attr` (relative to `base`) or `package.module:attr`."""
    source, attribute = split_spec(spec)
    found: object = load_module(source, base)
    owner = source
    for name in attribute.split("."):
        try:
            found = getattr(found, name)
        except AttributeError:
            raise LayerSwapError(printable(f"{owner} has no {name!r}.{_offer(name, found)}")) from None
        owner += f":{name}" if owner == source else f".{name}"
    return found


def split_spec(spec: str) -> tuple[str, str]:
    """The file or module, and the attribute. The last colon divides them: a drive letter has one too."""
    source, _, attribute = spec.rpartition(":")
    if source and all(name.isidentifier() for name in attribute.split(".")):
        return source, attribute
    if spec.rstrip(":").endswith(".py"):
        raise LayerSwapError(printable(f"say what to take from the file, as in {spec.rstrip(':')}:NAME"))
    raise LayerSwapError(f"{spec!r} is neither file.py:NAME nor package.module:NAME")


def load_module(source: str, base: Path | None = None) -> ModuleType:
    """Import `package.module`, or run `file.py` once for each content it has had."""
    if source.endswith(".py"):
        return _run_file((base or Path()) / Path(source).expanduser())
    if not all(name.isidentifier() for name in source.split(".")):
        raise LayerSwapError(f"{source!r} is neither a .py file nor the name of a module")
    try:
        return importlib.import_module(source)
    except (Exception, SystemExit) as error:
        hint = ""
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            hint = f". Install it, or name a file, as in {source.replace('.', '/')}.py:NAME"
        raise LayerSwapError(f"cannot import {source}: {describe(error)}{hint}") from error


def describe(error: BaseException, file: Path | None = None) -> str:
    """An error from the user's code as one line, with the last line of `file` that it passed through."""
    if isinstance(error, SystemExit):
        return 'it exits when imported; put its script part under `if __name__ == "__main__":`'
    first = str(error).strip().partition("\n")[0]
    lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(file)]
    where = f" (line {lines[-1]})" if lines else ""
    return printable(f"{type(error).__name__}{': ' if first else ''}{first}{where}")


def _offer(name: str, owner: object) -> str:
    public = [n for n in dir(owner) if not n.startswith("_")]
    if isinstance(owner, ModuleType):
        public = [n for n in public if not isinstance(vars(owner).get(n), ModuleType)]
    return suggest(name, public) or (f" It has {', '.join(public)}." if 0 < len(public) <= 8 else "")


def _run_file(given: Path) -> ModuleType:
    path = given.resolve()
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        near = suggest(path.name, (sibling.name for sibling in path.parent.glob("*.py")))
        raise LayerSwapError(printable(f"there is no file {given}.{near}")) from None
    except OSError as error:
        raise LayerSwapError(printable(f"cannot read {given}: {error.strerror}")) from None

    name = f"layerswap_file_{hashlib.sha256(bytes(path) + content).hexdigest()[:16]}"
    if name not in _files:
        module = ModuleType(name)
        module.__file__ = str(path)
        try:
            with _importable(module, path.parent):
                exec(compile(content, path, "exec", dont_inherit=True), vars(module))
        except (Exception, SystemExit) as error:
            hint = ""
            if isinstance(error, ImportError) and "relative import" in str(error):
                hint = ". Name it as package.module:NAME"
            raise LayerSwapError(f"cannot load {printable(given)}: {describe(error, path)}{hint}") from error
        _files[name] = module
    return _files[name]


@contextmanager
def _importable(module: ModuleType, folder: Path) -> Iterator[None]:
    """Make a file and its siblings importable only while it runs.

    Pickle saves by name whatever it finds in `sys.modules`, and a later process could not import these.
    """
    on_path = any(Path(entry).resolve() == folder for entry in sys.path)
    before = set(sys.modules)
    sys.modules[module.__name__] = module  # dataclasses look their module up
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        added = set(sys.modules) - before
        siblings = {name for name in added if not on_path and _lies_in(folder, name)}
        for name in added:
            if name == module.__name__ or name.partition(".")[0] in siblings:
                del sys.modules[name]
        if str(folder) in sys.path:
            sys.path.remove(str(folder))


def _lies_in(folder: Path, name: str) -> bool:
    spec = None if "." in name else getattr(sys.modules[name], "__spec__", None)
    if spec is None:
        return False
    return spec.origin == str(folder / f"{name}.py") or str(folder / name) in (
        spec.submodule_search_locations or ()
    )
