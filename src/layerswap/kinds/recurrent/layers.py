"""The recurrent layers and their cells with a formula.

Shape errors have the types that the stock layers raise.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from layerswap.backends import STOCK
from layerswap.engine.directions import paired
from layerswap.engine.geometry import BATCH_SIZES
from layerswap.errors import LayerSwapError
from layerswap.formula import Formula
from layerswap.kinds.recurrent.state import State
from layerswap.layers.base import Swapped, autocast_dtype, empty_result, settings_of
from layerswap.layers.extras import Extra, for_each_unit
from layerswap.layers.side_inputs import SideValue, fit, with_keywords
from layerswap.programs.call import Tensors
from layerswap.runtime import Binding, run
from layerswap.runtime.binding import members_of
from layerswap.runtime.overrides import count, overrides
from layerswap.torch_private.compiling import constant_when_compiled
from layerswap.torch_private.modes import is_exporting, is_traced_or_transformed, jit_tracing


def suffixes(layer: nn.Module) -> list[str]:
    """The endings of the parameter names, one for each layer and direction."""
    if not isinstance(layer, nn.RNNBase):
        return [""]
    directions = ("", "_reverse") if layer.bidirectional else ("",)
    return [f"_l{depth}{direction}" for depth in range(layer.num_layers) for direction in directions]


class _Recurrent(Swapped):
    input_size: int
    hidden_size: int
    bias: bool
    _stock_name: ClassVar[str]

    @staticmethod
    def _extras(layer: Any, formula: Formula) -> list[Extra]:
        return [
            Extra(name + suffix, (*param.lead, param.stored_width(layer.hidden_size)), param, units_last=True)
            for suffix in suffixes(layer)
            for name, param in formula.params.items()
        ]

    def _start(self, hx: Any, x: Tensor, lead: tuple[int, ...]) -> list[Tensor]:
        """The initial states, each `[*lead, size]`, in the dtype of `x`."""
        shape = (*lead, self.hidden_size)
        if not isinstance(hx, Tensor | None):
            raise TypeError(
                f"{self._stock_name} expects its hidden state as one tensor, not {type(hx).__name__}"
            )
        return [x.new_zeros(shape) if hx is None else _checked("hidden", hx, shape, x)]

    def _finish(self, state: Sequence[Tensor]) -> Any:
        return state[0]

    def _check_features(self, x: Tensor) -> None:
        if x.shape[-1] != self.input_size:
            raise RuntimeError(
                f"input.size(-1) must be equal to input_size. Expected {self.input_size}, got {x.shape[-1]}"
            )

    def _operands(self, suffix: str, x: Tensor, state: Sequence[Tensor], projected: bool = False) -> Tensors:
        """Those of one layer in one direction, over the time-major rows `x`. It draws their noise."""
        binding = self._layerswap.binding
        formula, tensors = binding.formula, {"x": x}
        for name in ("weight_ih", "weight_hh", "weight_hr") if projected else ("weight_ih", "weight_hh"):
            weight = tensors[name] = getattr(self, name + suffix)
            if weight.dtype != x.dtype:
                if autocast_dtype(x) is None:
                    raise ValueError(
                        f"RNN input dtype ({x.dtype}) does not match weight dtype ({weight.dtype}). Convert "
                        f"input: input.to({weight.dtype}), or convert model: model.to({x.dtype})"
                    )
                tensors[name] = weight.to(x.dtype)
        for name in ("bias_ih", "bias_hh") if self.bias else ():
            tensors[name] = getattr(self, name + suffix)
        for name, param in formula.params.items():
            tensors[name] = for_each_unit(getattr(self, name + suffix), param, self.hidden_size, axis=-1)
        for name, noise in formula.noise.items():
            if _reads(binding, name, self.training):
                draw = torch.rand if noise.distribution == "uniform" else torch.randn
                rows = x.shape[0] if noise.per == "step" else state[0].shape[0]
                dtype = torch.promote_types(x.dtype, torch.float32)
                tensors[name] = draw(rows, self.hidden_size, dtype=dtype, device=x.device)
        for at, name in enumerate(binding.kind.states(formula)):
            tensors[name] = state[at]
        return tensors

    def _sweep(
        self, tensors: Tensors, more: Tensors, reverse: bool = False, single_step: bool = False
    ) -> tuple[Tensor, ...]:
        """The output before any projection, then the final states."""
        binding, x = self._layerswap.binding, tensors["x"]
        if x.shape[0] == 0:
            state = [tensors[name] for name in binding.kind.states(binding.formula)]
            ends = [empty_result(part.shape, part, tensors.values()) for part in state]
            return empty_result((0, self.hidden_size), x, tensors.values()), *ends
        return run(binding, {**tensors, **more}, self.training, (reverse, single_step, self._has_relu()))

    def _has_relu(self) -> bool:
        return False

    def _loses_on(self, tensor: Tensor) -> bool:
        """Whether our kernels are known to be slower than the stock ones for tensors like this CUDA one."""
        raise NotImplementedError

    def _yields_to_stock(self, tensor: Tensor) -> bool:
        binding = self._layerswap.binding
        return (
            tensor.is_cuda
            and binding.backend == "auto"
            and binding.formula.is_stock
            and self._loses_on(tensor)
        )

    def _counted_as_stock(self, x: Tensor) -> bool:
        """Whether this call is left to the stock kernel. A compiler, an exporter or a check gets ours."""
        if not x.is_cuda or torch.compiler.is_compiling() or is_traced_or_transformed():
            return False
        if overrides().backend or overrides().interceptor or not self._yields_to_stock(x):
            return False
        count(self._layerswap.binding, STOCK, len(suffixes(self)))
        return True

    def _given(self, x: Tensor, keywords: dict[str, Any]) -> dict[str, SideValue]:
        """The side inputs that have been fed, and those that came by keyword."""
        formula = self._layerswap.binding.formula
        fed = self._layerswap.fed.read(formula.inputs, x.device) if formula.inputs else {}
        return with_keywords(formula, fed, keywords) if keywords else fed


class _WithCellState(_Recurrent):
    def _start(self, hx: Any, x: Tensor, lead: tuple[int, ...]) -> list[Tensor]:
        formula = self._layerswap.binding.formula
        shape, fed_back = (
            (*lead, self.hidden_size),
            (*lead, getattr(self, "proj_size", 0) or self.hidden_size),
        )
        if hx is None:
            given = [x.new_zeros(fed_back), x.new_zeros(shape)]
        else:
            if isinstance(hx, Tensor) or len(hx) != 2:
                raise RuntimeError("an LSTM expects two hidden states, (h, c)")
            given = [_checked("hidden[0]", hx[0], fed_back, x), _checked("hidden[1]", hx[1], shape, x)]
        if isinstance(hx, State):
            if set(hx.extra) != set(formula.states):
                raise LayerSwapError(
                    f"{formula.name} keeps the extra states {list(formula.states)}, "
                    f"but the State passed in has {list(hx.extra)}"
                )
            return given + [_checked(f"state {name!r}", hx.extra[name], shape, x) for name in formula.states]
        if hx is not None and formula.states and not self._layerswap.restart_states:
            raise LayerSwapError(
                f"{formula.name} keeps the extra states {list(formula.states)}, which a plain (h, c) pair "
                "would lose. Pass back the ls.State that the layer returned (it has .detach() and .to()), or "
                "say `restart_states: true` in the rule to start them afresh on each such call."
            )
        return given + [x.new_full(shape, value) for value in formula.states.values()]

    def _finish(self, state: Sequence[Tensor]) -> Any:
        names = self._layerswap.binding.formula.states
        if names:
            return State(state[0], state[1], dict(zip(names, state[2:], strict=True)))
        return state[0], state[1]


class _Sequence(_Recurrent):
    num_layers: int
    batch_first: bool
    dropout: float
    bidirectional: bool
    proj_size: int

    def forward(self, input: Any, hx: Any = None, **sides: Any) -> Any:
        if isinstance(input, fx.Proxy):
            return self._record(input, hx, **sides)
        packed = isinstance(input, PackedSequence)
        differentiable = self.training or not torch.is_grad_enabled()  # cuDNN has no backward in eval mode
        if differentiable and not sides and self._counted_as_stock(input.data if packed else input):
            return super().forward(input, hx)
        more = {}
        if packed:
            x, batch_sizes = input.data, input.batch_sizes
            more[BATCH_SIZES] = batch_sizes
            if x.dim() != 2:
                raise RuntimeError(f"input must have 2 dimensions, got {x.dim()}")
            steps, batch = batch_sizes.shape[0], (batch_sizes[0].item(),)  # int() would stop an export
        elif input.dim() in (2, 3):
            x = input.transpose(0, 1) if self.batch_first and input.dim() == 3 else input
            steps, batch = x.shape[0], tuple(x.shape[1:-1])
            x = x.flatten(0, -2)
        else:
            raise ValueError(f"{self._stock_name}: Expected input to be 2D or 3D, got {input.dim()}D instead")
        if steps == 0:
            raise RuntimeError("Expected sequence length to be larger than 0 in RNN")
        if (dtype := autocast_dtype(x)) is not None:
            x = x.to(dtype)

        directions = 2 if self.bidirectional else 1
        self._check_features(x)
        start = self._start(hx, x, (self.num_layers * directions, *batch))
        if not batch:
            start = [tensor.unsqueeze(1) for tensor in start]
        elif packed and hx is not None and input.sorted_indices is not None:
            start = [tensor.index_select(1, input.sorted_indices) for tensor in start]
        more.update({name: self._side(name, value, input) for name, value in self._given(x, sides).items()})

        finals, endings = [], suffixes(self)
        for first in range(0, len(endings), directions):
            if first and self.dropout and self.training:
                x = F.dropout(x, self.dropout)
            each = [
                self._operands(endings[at], x, [tensor[at] for tensor in start], self.proj_size > 0)
                for at in range(first, first + directions)
            ]
            x, ends = self._layer(each, more)
            finals += ends

        end = [torch.stack(tensors) for tensors in zip(*finals, strict=True)]
        if packed:
            if input.unsorted_indices is not None:
                end = [tensor.index_select(1, input.unsorted_indices) for tensor in end]
            return PackedSequence(x, *input[1:]), self._finish(end)
        if not batch:
            return x, self._finish([tensor.squeeze(1) for tensor in end])
        x = x.view(steps, *batch, x.shape[1])
        return x.transpose(0, 1) if self.batch_first else x, self._finish(end)

    _run = forward

    def _layer(self, each: Sequence[Tensors], more: Tensors) -> tuple[Tensor, list[Sequence[Tensor]]]:
        """From the operands of `each` direction: the output of them all, and the final states of each."""
        if _may_pair(each):
            sweeps = [self._sweep(paired(*each), more)]
            results = list(zip(*[both.chunk(2, 1) for both in sweeps[0]], strict=True))
        else:
            results = sweeps = [self._sweep(own, more, reverse=at > 0) for at, own in enumerate(each)]
        ys = [one[0] for one in sweeps]
        if self.proj_size:
            ys = [F.linear(one[0], own["weight_hr"]) for one, own in zip(results, each, strict=True)]
        return ys[0] if len(ys) == 1 else torch.cat(ys, 1), [one[1:] for one in results]

    def _side(self, name: str, value: SideValue, input: Tensor | PackedSequence) -> Tensor:
        """A side input in one of the `SIDE_FORMS`, with time-major rows."""
        packed, own = isinstance(input, PackedSequence), None
        if packed and isinstance(value, PackedSequence):  # its samples may be sorted in another order
            value, own = pad_packed_sequence(value, batch_first=self.batch_first)
        rank = 3 if isinstance(input, PackedSequence) else input.dim()
        turned = self.batch_first and rank == 3
        value, units = _with_units(value, rank, self.hidden_size)
        axes = f"one value per {'sample and step' if turned else 'step and sample'}, or for each unit too"
        if isinstance(input, Tensor):
            rows = fit(name, value, (*input.shape[:-1], *units), axes)
            rows = rows.transpose(0, 1) if turned else rows
            if units and isinstance(value, Tensor) and value.shape[turned] == 1:
                return rows[:1].reshape(1, -1, *units)
            return rows.reshape(-1, *units)
        batch: Any = input.batch_sizes[0].item()
        lengths = (input.batch_sizes > torch.arange(batch, device="cpu")[:, None]).sum(1)
        if own is not None:
            wanted = lengths if input.unsorted_indices is None else lengths[input.unsorted_indices.cpu()]
            if not torch.equal(own, wanted):
                raise LayerSwapError(f"the side input {name!r} is packed with other lengths than the input")
        assert isinstance(value, Tensor)
        steps, static = input.batch_sizes.shape[0], bool(units) and value.shape[turned] == 1
        # It may be padded beyond the longest sequence, whose length an export does not know.
        if static or (value.dim() > 1 and (isinstance(steps, torch.SymInt) or steps <= value.shape[turned])):
            steps = value.shape[turned]
        padded = fit(name, value, (batch, steps, *units) if turned else (steps, batch, *units), axes)
        padded = padded.transpose(0, 1) if turned else padded
        if input.sorted_indices is not None:
            padded = padded.index_select(1, input.sorted_indices)
        if static:
            return padded
        # The view tells an export that the counts agree.
        return pack_padded_sequence(padded, lengths).data.view(input.data.shape[0], *units)

    def _loses_on(self, tensor: Tensor) -> bool:
        """Before Ampere, cuDNN has the tensor cores and Triton has not."""
        is_old = not torch.version.hip and torch.cuda.get_device_capability(tensor.device) < (8, 0)
        return is_old and torch.backends.cudnn.is_acceptable(tensor)

    def flatten_parameters(self) -> None:
        """Only cuDNN wants the weights in one block."""
        weight = getattr(self, "weight_ih_l0", None)
        if settings_of(self) and isinstance(weight, Tensor) and self._yields_to_stock(weight):
            super().flatten_parameters()  # type: ignore[misc]


class _Cell(_Recurrent):
    def forward(self, input: Tensor, hx: Any = None, **sides: Any) -> Any:
        if isinstance(input, fx.Proxy):
            return self._record(input, hx, **sides)
        if not sides and self._counted_as_stock(input):
            return super().forward(input, hx)
        if input.dim() not in (1, 2):
            raise ValueError(f"{self._stock_name}: Expected input to be 1D or 2D, got {input.dim()}D instead")
        x = input if (dtype := autocast_dtype(input)) is None else input.to(dtype)
        batch = tuple(x.shape[:-1])
        try:
            self._check_features(x)
            start = self._start(hx, x, batch)
        except RuntimeError as error:
            raise self._stock_error(x, hx) or error from None
        if not batch:
            x, start = x[None], [tensor[None] for tensor in start]
        side = {}
        for name, given in self._given(x, sides).items():
            value, units = _with_units(given, input.dim(), self.hidden_size)
            side[name] = fit(
                name, value, (*batch, *units), "one value per sample, or for each unit too"
            ).reshape(-1, *units)
        final = self._sweep(self._operands("", x, start), side, single_step=True)[1:]
        return self._finish(final if batch else [tensor[0] for tensor in final])

    _run = forward

    def _loses_on(self, tensor: Tensor) -> bool:
        """One step is the same few launches either way, and ours take the host twice as long."""
        return True

    def _stock_error(self, x: Tensor, hx: Any) -> Exception | None:
        """The stock cell words its errors unlike the layer, and has another type for a state's rank."""
        states = list(enumerate(hx if isinstance(hx, (tuple, list, State)) else [] if hx is None else [hx]))
        for at, state in states:
            if state.dim() not in (1, 2):
                name = "hidden" if state is hx else f"hx[{at}]"
                return ValueError(
                    f"{self._stock_name}: Expected {name} to be 1D or 2D, got {state.dim()}D instead"
                )
        if x.shape[-1] != self.input_size:
            return RuntimeError(
                f"input has inconsistent input_size: got {x.shape[-1]} expected {self.input_size}"
            )
        for at, state in states:
            if state.dim() == x.dim() == 2 and len(state) != len(x):
                return RuntimeError(
                    f"Input batch size {len(x)} doesn't match hidden{at} batch size {len(state)}"
                )
            if state.shape[-1] != self.hidden_size:
                return RuntimeError(
                    f"hidden{at} has inconsistent hidden_size: got {state.shape[-1]}, "
                    f"expected {self.hidden_size}"
                )
        return None


class LSTM(_WithCellState, _Sequence, nn.LSTM):
    _stock_name = "LSTM"


class GRU(_Sequence, nn.GRU):
    _stock_name = "GRU"


class RNN(_Sequence, nn.RNN):
    _stock_name = "RNN"

    def _has_relu(self) -> bool:
        return self.mode == "RNN_RELU"


class LSTMCell(_WithCellState, _Cell, nn.LSTMCell):
    _stock_name = "LSTMCell"


class GRUCell(_Cell, nn.GRUCell):
    _stock_name = "GRUCell"


class RNNCell(_Cell, nn.RNNCell):
    _stock_name = "RNNCell"

    def _has_relu(self) -> bool:
        if self.nonlinearity not in ("tanh", "relu"):
            raise RuntimeError(f"Unknown nonlinearity: {self.nonlinearity}")
        return self.nonlinearity == "relu"


def _may_pair(each: Sequence[Tensors]) -> bool:
    """Only a GPU gains by it, and an exported graph may be meant for any device."""
    x = each[0]["x"]
    if len(each) == 1 or not x.is_cuda or is_exporting():
        return False
    if not torch.compiler.is_dynamo_compiling() and jit_tracing():
        return False
    return x.shape[0] > 0 and all(tensor.dtype == each[1][name].dtype for name, tensor in each[0].items())


def _reads(binding: Binding, noise: str, training: bool) -> bool:
    """Whether the results depend on `noise`, so that it must be drawn."""
    if torch.compiler.is_dynamo_compiling():
        return _group_reads(binding.program_group, binding.options.stamp, noise, training)
    program = binding.program(training, torch.float32, ("bias_ih", *binding.formula.inputs))
    return program.trace is None or noise in program.reads


@constant_when_compiled
def _group_reads(program_group: str, stamp: str, noise: str, training: bool) -> bool:
    return _reads(members_of(program_group, stamp)[0], noise, training)


def _checked(name: str, state: Tensor, shape: tuple[int, ...], x: Tensor) -> Tensor:
    if state.shape != shape:
        raise RuntimeError(f"Expected {name} size {shape}, got {list(state.shape)}")
    if state.dtype == x.dtype:
        return state
    if autocast_dtype(x) is None:
        raise RuntimeError(f"Expected {name} to have the input's dtype, {x.dtype}, got {state.dtype}")
    return state.to(x.dtype)


def _with_units(value: SideValue, rank: int, hidden: int) -> tuple[SideValue, tuple[int, ...]]:
    """A side input with the input's `rank` ends in an axis for the units, or in one of size 1, which goes."""
    if not isinstance(value, Tensor) or value.dim() != rank:
        return value, ()
    return (value.squeeze(-1), ()) if value.shape[-1] == 1 else (value, (hidden,))
