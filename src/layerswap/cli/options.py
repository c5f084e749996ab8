"""`--with`: formulas' options from the command line. Each goes to every formula that has it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from layerswap.cli.targets import parse_args
from layerswap.errors import LayerSwapError
from layerswap.text import suggest

if TYPE_CHECKING:
    import torch

    from layerswap.formula import Formula, Option
    from layerswap.rules import Rule

With = Annotated[
    list[str] | None,
    typer.Option("--with", metavar="NAME=VALUE", help="A formula's option, as in scale=1.5. Repeatable."),
]


def options_for(formulas: Iterable[Formula], pairs: Sequence[str] | None) -> dict[Formula, dict[str, Option]]:
    """Each formula's share of `pairs`, checked."""
    from layerswap.rules.reader import scalar

    values = parse_args(pairs, "--with takes NAME=VALUE, as in scale=1.5")
    found: dict[Formula, dict[str, Option]] = {formula: {} for formula in formulas}
    known = dict.fromkeys(name for formula in found for name in formula.defaults)
    for name, _, text in (pair.partition("=") for pair in pairs or ()):
        if name not in known:
            offer = f"the options are {', '.join(known)}" if known else "there are no options"
            raise LayerSwapError(f"--with: no formula here takes {name!r}; {offer}.{suggest(name, known)}")
        value = values[name]
        for formula, options in found.items():
            if isinstance(formula.defaults.get(name), str):
                options[name] = formula.option(name, value if isinstance(value, str) else text)
            elif name in formula.defaults:  # as a rule file would read it
                options[name] = formula.option(name, scalar(value) if isinstance(value, str) else value)
    return found


def with_options(rules: str, pairs: Sequence[str] | None) -> list[Rule]:
    """The rules, with `pairs` over what their own `with:` says."""
    from layerswap.formula import Formula
    from layerswap.rules import load_rules

    def formulas(some: Iterable[Rule]) -> Iterator[Formula]:
        for rule in some:
            yield from [rule.use] if isinstance(rule.use, Formula) else formulas(rule.then)

    def changed(rule: Rule) -> Rule:
        if isinstance(rule.use, Formula):
            return replace(rule, options={**rule.options, **options[rule.use]})
        return replace(rule, then=tuple(map(changed, rule.then)))

    loaded = load_rules(rules)
    options = options_for(formulas(loaded), pairs)
    return [changed(rule) for rule in loaded]


def set_options(model: torch.nn.Module, pairs: Sequence[str] | None) -> None:
    """The same for a model that is swapped already."""
    from layerswap.layers import settings_of

    bindings = [settings.binding for module in model.modules() if (settings := settings_of(module))]
    options = options_for((binding.formula for binding in bindings), pairs)
    for binding in bindings:
        binding.options.update(options[binding.formula])
