"""What the back ends ask of a kind. A family imports each answer when it is first asked for."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, Protocol

from layerswap.backends.probes import Probes
from layerswap.programs.call import Call, CallKind, P, Program, Tensors
from layerswap.programs.stages import Kernel


class CppKernels(Protocol):
    """A family's module `cpp`. Both other functions take the items of `specialisation(call)` last."""

    @property
    def specialisation(self) -> Callable[..., tuple[Any, ...]]: ...
    @property
    def source(self) -> Callable[..., str]: ...  # from the program
    @property
    def Kernel(self) -> Callable[..., Kernel]: ...  # from the loaded library and the program


class TritonKernels(Protocol):
    """A family's module `triton`."""

    def variants(self, call: Call[Any]) -> Sequence[Any]:
        """Each `Variant` that can run `call`, best first."""

    def variant_key(self, call: Call[Any]) -> Hashable:
        """All that the choice among them depends on, besides the operands' names and dtypes."""


class Flops(Protocol):
    """A family's module `flops`."""

    def forward(self, call: Call[Any]) -> int: ...
    def backward(self, call: Call[Any], needs: Collection[str]) -> int: ...


class KernelKind(CallKind[P]):
    @abstractmethod
    def eager(self, call: Call[P], tensors: Tensors) -> Tensors:
        """Run the user's own code on `tensors`, which are the call's in the dtype of the maths."""

    @abstractmethod
    def cpp(self, call: Call[P]) -> CppKernels: ...

    @abstractmethod
    def triton(self, call: Call[P]) -> TritonKernels: ...

    @abstractmethod
    def probes(self) -> Probes[P]: ...

    @abstractmethod
    def flops(self) -> Flops: ...

    def fuses(self, call: Call[P]) -> bool:
        return True

    def unfused(self, call: Call[P]) -> Kernel | None:
        """Stages of plain PyTorch, if the user's own function cannot stand in for a kernel."""
        return None


def kernels_of(program: Program) -> KernelKind[Any]:
    return KernelKind.named(program.kind.name)
