"""A function that has one of the published names: whether this version is understood, and its arguments."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from functools import lru_cache
from types import FunctionType
from typing import Any

import torch

from layerswap.kinds.scan import plain
from layerswap.kinds.scan.operands import NotTakenOver
from layerswap.kinds.scan.table import FORMS, PACKAGES, PACKING
from layerswap.loading import describe
from layerswap.torch_private.tracing import isolated
from layerswap.torch_private.trees import tree_leaves

_SIZES = {"b": 2, "t": 5, "h": 4, "g": 2, "d": 6, "n": 3}
_SWITCHES = "delta_softplus dt_softplus use_qk_l2norm_in_kernel return_last_state return_final_states"
_SETTINGS = dict.fromkeys([*_SWITCHES.split(), "output_final_state"], True)
_SETTINGS |= {"chunk_size": 4, "dt_limit": (0.3, 2.0), "scale": 0.7}  # type: ignore[dict-item]


def package_of(function: FunctionType) -> str:
    """By its globals, since a decorator copies `__module__`."""
    return str(function.__globals__.get("__name__")).partition(".")[0]


class Published:
    """`trouble` says why it cannot be taken over."""

    def __init__(self, function: FunctionType) -> None:
        self.name, self.form = function.__name__, FORMS[function.__name__]
        self.is_kernel = package_of(function) in PACKAGES
        parameters = inspect.signature(function).parameters
        named = [p for p in parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.positions = tuple(p.name for p in named)
        self.defaults = {p.name: p.default for p in named if p.default is not p.empty}
        self.names, refused = self.form.names, self.form.refused.split()
        # A kernel reads its `**kwargs`, where a plain function may drop them.
        self.read = {
            theirs: ours
            for theirs, ours in self.names.items()
            if ours
            and ours not in refused
            and (self.is_kernel or theirs in self.positions or ours in PACKING)
        }
        self.read_defaults = {self.read[n]: value for n, value in self.defaults.items() if n in self.read}
        self.refused_defaults = [
            n
            for n, value in self.defaults.items()
            if n in refused and value is not None and value is not False
        ]
        # Where no kernel is installed, transformers' stand-in for a fused path does nothing, and says so.
        self.declines = self.form.example is None and not self.is_kernel
        trouble = self._unknown_arguments() or (
            None if self.is_kernel else isolated(lambda: self._tried(function))
        )
        self.trouble = trouble and f"its {self.name} {trouble}"

    def arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Those of a call, as the adapter takes them. Raises `NotTakenOver`."""
        arguments = dict(self.read_defaults)
        for theirs, value in (*zip(self.positions, args, strict=False), *kwargs.items()):
            if theirs in self.read:
                arguments[self.read[theirs]] = value
            # Models also pass on keywords that are meant for other layers.
            elif value is not None and value is not False and self.names.get(theirs):
                raise NotTakenOver(f"it sets {theirs}")
        for theirs in self.refused_defaults:
            if theirs not in kwargs and theirs not in self.positions[: len(args)]:
                raise NotTakenOver(f"it sets {theirs}")
        return arguments

    def _unknown_arguments(self) -> str | None:
        if unknown := [name for name in self.positions if name not in self.names]:
            return f"has the argument {unknown[0]!r}, which this layerswap does not know"
        present = {self.names[name] for name in self.positions}
        lacking = [n for n, p in self.form.keywords.items() if p.default is p.empty and n not in present]
        return f"lacks the argument {lacking[0]!r}" if lacking else None

    def _tried(self, function: FunctionType) -> str | None:
        """A copy under the same name may have other maths, which the stock formula must not replace."""
        generator, example = torch.Generator().manual_seed(0), dict[str, Any](_SETTINGS)
        for name, axes in (self.form.example or {}).items():
            values = torch.rand([_SIZES[axis] for axis in axes], generator=generator, dtype=torch.float32)
            example[name] = (
                -2 * values if name in ("A", "g") else values if name == "beta" else 4 * values - 2
            )
        given = {n: example[self.names[n] or n] for n in self.positions if (self.names[n] or n) in example}
        given = dict.fromkeys(set(self.positions) - self.defaults.keys()) | given
        ours = self.arguments((), {n: v.clone() if torch.is_tensor(v) else v for n, v in given.items()})
        try:
            with torch.no_grad():
                actual = function(**given)
                if self.declines:
                    return None if actual is None else "does a whole layer's work in its own way"
                expected = self.form.adapter(
                    plain.ssm_loop if self.form.kind == "ssm" else plain.delta_loop, **ours
                )
        except Exception as error:
            return f"cannot be tried on the CPU, to see that it has the published maths ({describe(error)})"
        results = [tree_leaves((actual, given.get("state"))), tree_leaves((expected, ours.get("state")))]
        try:
            torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3, check_dtype=False)
        except (AssertionError, TypeError, ValueError):
            return "gives other results than the published function of that name"
        return None


published = lru_cache(maxsize=256)(Published)
