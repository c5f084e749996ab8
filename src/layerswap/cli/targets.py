"""The model and the inputs that a command line names. Torch is imported only when one is built."""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from layerswap.errors import LayerSwapError
from layerswap.loading import describe, load_attribute, load_module, split_spec
from layerswap.text import printable, suggest

if TYPE_CHECKING:
    import torch

SPELLINGS = "file.py:NAME, package.module:NAME, torchvision:NAME or timm:NAME"

Target = Annotated[str, typer.Argument(metavar="MODEL", help=f"The model: {SPELLINGS}.", show_default=False)]
_RULES = "A rules file, a shipped set, a built-in formula or file.py:FORMULA."
Rules = Annotated[str | None, typer.Argument(help=_RULES, show_default=False)]
RulesOption = Annotated[str | None, typer.Option("--rules", metavar="RULES", help="The same as RULES.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON and nothing else.")]
Args = Annotated[
    list[str] | None,
    typer.Option(
        "--arg", metavar="NAME=VALUE", help="A constructor argument, as in num_classes=10. Repeatable."
    ),
]
All = Annotated[bool, typer.Option("--all", help="A row for each layer, with like rows not folded.")]
Weights = Annotated[Path | None, typer.Option("--weights", metavar="FILE", help="A state dict to load.")]
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", metavar="SHAPE", help="An input, as in 1x3x224x224 or 8x20:int64. Repeatable."),
]

_WORDS = {"true": True, "false": False, "none": None, "null": None}


def one_of(rules: str | None, option: str | None) -> str | None:
    if rules is not None and option is not None:
        raise LayerSwapError("give the rules once, as RULES or with --rules")
    if "" in (rules, option):  # an unset shell variable must not stand for the stock maths
        raise LayerSwapError("the name of the rules is empty")
    return rules or option


def load_model(target: str, args: Sequence[str] | None = None) -> torch.nn.Module:
    """Build the model that `target` names, with `NAME=VALUE` constructor arguments."""
    import torch

    keywords = parse_args(args)
    # What the user's code prints must not end up in output that a script reads.
    with redirect_stdout(sys.stderr):
        found = _find(target)
        if isinstance(found, torch.nn.Module):
            if keywords:
                raise LayerSwapError(f"{printable(target)} is built already, so it takes no --arg")
        elif callable(found):
            found = _build(target, found, keywords)
    if not isinstance(found, torch.nn.Module):
        raise LayerSwapError(f"{printable(target)} gives a {type(found).__name__}, not a torch.nn.Module")
    return found


def parse_args(
    args: Sequence[str] | None, usage: str = "--arg takes NAME=VALUE, as in num_classes=10"
) -> dict[str, Any]:
    """`NAME=VALUE` pairs as keywords. A value is a Python literal where it reads as one, or else a string."""
    keywords: dict[str, Any] = {}
    for pair in args or ():
        name, equals, text = pair.partition("=")
        if not (equals and name.isidentifier()):
            raise LayerSwapError(f"{usage}, not {pair!r}")
        try:
            keywords[name] = ast.literal_eval(text)
        except (ValueError, SyntaxError, TypeError):
            keywords[name] = _WORDS.get(text.lower(), text)
    return keywords


def parse_shape(shape: str) -> tuple[int, ...]:
    sizes = re.split(r"\s*[xX×,]\s*", shape.strip("()[] ,"))
    if not all(re.fullmatch("[1-9][0-9]*", size) for size in sizes):
        raise LayerSwapError(f"--input takes a shape, as in 1x3x224x224, not {shape!r}")
    return tuple(map(int, sizes))


def make_inputs(specs: Sequence[str] | None) -> tuple[torch.Tensor, ...]:
    """A CPU tensor for each `SHAPE[:DTYPE]`, the same on every run.

    Floats are standard normal. Integers are 0 or 1, which any embedding and any mask accepts.
    """
    import torch

    generator = torch.Generator().manual_seed(0)
    tensors = []
    for spec in specs or ():
        shape, _, name = spec.partition(":")
        sizes = parse_shape(shape)
        dtypes = {key: value for key, value in vars(torch).items() if isinstance(value, torch.dtype)}
        dtype = dtypes.get(name or "float32")
        if dtype is None:
            raise LayerSwapError(f"--input {spec!r}: torch has no dtype {name!r}.{suggest(name, dtypes)}")
        draw = torch.randn if dtype.is_floating_point or dtype.is_complex else partial(torch.randint, 2)
        try:
            tensors.append(draw(sizes, generator=generator).to(dtype))
        except (RuntimeError, TypeError) as error:
            raise LayerSwapError(f"cannot make --input {spec}: {describe(error)}") from None
    return tuple(tensors)


def _find(target: str) -> object:
    library, _, name = target.partition(":")
    if library in ("torchvision", "timm"):
        return _from_library(library, name)
    if ":" not in target and not target.endswith(".py"):
        raise LayerSwapError(f"{target!r} does not name a model; write {SPELLINGS}")
    source, _ = split_spec(target)
    # As under `python file.py` or `python -m`: a model may import its neighbours as late as its forward.
    folder = Path(source).expanduser().resolve().parent if source.endswith(".py") else Path.cwd()
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    found = load_attribute(target)
    # transformers and torch.compile look up the module of a model's class.
    module = load_module(source)
    sys.modules.setdefault(module.__name__, module)
    return found


def _from_library(library: str, name: str) -> Callable[..., object]:
    try:
        module = load_module("torchvision.models" if library == "torchvision" else library)
    except LayerSwapError as error:
        if isinstance(error.__cause__, ModuleNotFoundError):
            raise LayerSwapError(f"{library}:NAME needs {library}: pip install {library}") from None
        raise
    if library == "torchvision":
        known, build = name.lower() in module.list_models(), module.get_model
    else:
        known, build = module.is_model(name), module.create_model
    if not known:
        raise LayerSwapError(f"{library} has no model {name!r}.{suggest(name, module.list_models())}")
    return partial(build, name)


def _build(target: str, build: Callable[..., object], keywords: dict[str, Any]) -> object:
    try:
        return build(**keywords)
    except (Exception, SystemExit) as error:
        missing = isinstance(error, TypeError) and "required" in str(error)
        hint = ". Give it with --arg NAME=VALUE" if missing else ""
        cause = describe(error, Path(target.rpartition(":")[0]).resolve())
        raise LayerSwapError(f"cannot build {printable(target)}: {cause}{hint}") from error
