"""ATen's CUDA operations, run as CPU ones on the same memory."""

import ctypes
import warnings

import torch
from torch.utils._pytree import tree_map, tree_map_only

from tests.mock_gpu import gpu

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")
_Work = ctypes.CFUNCTYPE(ctypes.c_int)
_graph_nodes = []  # the mock holds only their addresses

# These touch no data, or only copy it through the runtime.
_LEFT_ALONE = (
    "empty",
    "set_",
    "resize",
    "is_",
    "record_stream",
    "_local_scalar",
    "_reshape_alias",
    "_efficientzero",
)
# The products that layerswap asks for. ATen's own host code reads the precision switches, and calls cuBLAS.
_THROUGH_CUBLAS = (aten.mm.out, aten.addmm.out)
# These are written for all devices at once, and would launch kernels or choose cuDNN.
_CONVOLUTIONS = (aten.convolution.default, aten.convolution_backward.default)
_COMPOSITE = [aten.copy_.default, *_CONVOLUTIONS]
_COMPOSITE += [aten.arange.default, aten.arange.start, aten.arange.start_step]


def _on_host(tensor):
    """A CPU tensor over the same memory, which it does not keep alive."""
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    host = torch.empty(0, dtype=tensor.dtype, device="cpu")
    host.set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_neg(host, tensor.is_neg())
    return host


def _with_tensors_for_numbers(op, args):
    """The dispatcher hands over `x + 1` with a Python number where the schema has a tensor."""
    like = next((arg for arg in args if isinstance(arg, torch.Tensor)), None)

    def restored(arg, declared):
        if str(declared.type) != "Tensor" or not isinstance(arg, int | float):
            return arg
        keeps_digits = isinstance(arg, float) and like.is_floating_point() and like.ndim
        return torch.tensor(
            arg, dtype=torch.float64 if keeps_digits else torch.result_type(like, arg), device="cpu"
        )

    return [restored(*pair) for pair in zip(args, op._schema.arguments, strict=False)]


def _fallback(op, compute):
    def run(*args, **kwargs):
        with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableFuncTorch():
            return _run(op, compute, _with_tensors_for_numbers(op, args), kwargs)

    return run


def _run(op, compute, args, kwargs):
    given = gpu.tensors_in((args, kwargs))
    devices = [tensor.device for tensor in given if tensor.is_cuda] or [kwargs["device"]]
    if op is not aten.copy_.default and "index" not in op.name():
        if strays := {tensor.device for tensor in given if tensor.is_cuda or tensor.ndim} - {devices[0]}:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, not {devices[0]} and {strays}"
            )
    elif op is aten.copy_.default and any(t.is_cpu for t in given) and not (args[2:] and args[2]):
        torch.cuda.current_stream(devices[0]).synchronize()
    originals = {}

    def to_host(value):
        if isinstance(value, torch.Tensor):
            host = _on_host(value) if value.is_cuda or value.ndim or value is args[0] else value.clone()
            originals[id(host)] = value
            return host
        if isinstance(value, torch.Generator):
            value.set_offset(value.get_offset() + 4)
            return torch.Generator().manual_seed((value.initial_seed() * 7919 + value.get_offset()) % 2**63)
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def to_meta(value):
        if isinstance(value, torch.Tensor):
            meta = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
            originals[id(meta)] = value
            return meta
        if isinstance(value, torch.Generator):
            return None
        return torch.device("meta") if isinstance(value, torch.device) else value

    def to_device(result):
        if (original := originals.get(id(result))) is not None:
            return original
        return torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device=devices[0])

    def to_host_resizable(value):
        """An empty `out=` takes the size of the result."""
        is_unsized = isinstance(value, torch.Tensor) and value.is_cuda and not value.numel()
        if not is_unsized:
            return to_host(value)
        originals[id(host := torch.empty(value.shape, dtype=value.dtype, device="cpu"))] = value
        return host

    deferred = torch.cuda.is_current_stream_capturing() or not gpu.state.executes
    # On meta tensors a convolution loses channels-last. It writes no argument, so a capture may run it.
    on_meta = deferred and not (gpu.state.executes and op in _CONVOLUTIONS)
    first = tree_map(to_meta if on_meta else to_host_resizable, (args, kwargs))
    found = compute(*first[0], **first[1])
    results = tree_map_only(torch.Tensor, to_device, found)
    pairs = list(zip(gpu.tensors_in(results), gpu.tensors_in(found), strict=True))
    for result, value in pairs:
        if result.shape != value.shape:
            result.resize_(value.shape)
    targets = [_on_host(result) for result, _ in pairs]
    for launches in gpu.watchers:
        launches.append(gpu.Launch(op.name(), gpu.total_bytes([*given, *gpu.tensors_in(results)])))

    def deliver(values):
        for target, value in zip(targets, gpu.tensors_in(values), strict=True):
            if target.data_ptr() != value.data_ptr():
                target.copy_(value)

    if not deferred:
        deliver(found)
    elif gpu.state.executes:
        hosts = tree_map(to_host_resizable, (args, kwargs))

        def replay():
            with torch.inference_mode(), torch.autocast("cpu", enabled=False):
                deliver(compute(*hosts[0], **hosts[1]))
            return 0

        _graph_nodes.append(_Work(replay))
        stream = ctypes.c_void_p(torch.cuda.current_stream(devices[0]).cuda_stream)
        gpu.native.mock_submit(stream, _graph_nodes[-1])
    return results


def _poisoning(op):
    """New memory holds NaN, so that a result which no kernel wrote shows."""
    allocate = torch.library.get_kernel(op, "CUDA")

    def run(keys, *args, **kwargs):
        tensor = allocate.call_boxed(keys, *args, **kwargs)
        if gpu.state.executes and not torch.cuda.is_current_stream_capturing():
            ctypes.memset(tensor.data_ptr(), 0xFF, tensor.untyped_storage().nbytes())
        return tensor

    return run


def _lstm_cell(from_input, from_hidden, c, bias_ih=None, bias_hh=None):
    gates = from_input + from_hidden + (0 if bias_ih is None else bias_ih + bias_hh)
    i, f, g, o = gates.chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    c = f * c + i * g
    return o * c.tanh(), c, torch.cat([i, f, g, o], 1)


def _lstm_cell_backward(grad_h, grad_c, old_c, c, gates, has_bias):
    i, f, g, o = gates.chunk(4, 1)
    grad_h, grad_c = (torch.zeros_like(c) if grad is None else grad for grad in (grad_h, grad_c))
    grad_c = grad_c + grad_h * o * (1 - c.tanh() ** 2)
    parts = [grad_c * g * i * (1 - i), grad_c * old_c * f * (1 - f), grad_c * i * (1 - g * g)]
    grad_gates = torch.cat([*parts, grad_h * c.tanh() * o * (1 - o)], 1)
    return grad_gates, grad_c * f, grad_gates.sum(0) if has_bias else None


# The operations that have no CPU kernel.
_BY_HAND = {
    aten._thnn_fused_lstm_cell.default: _lstm_cell,
    aten._thnn_fused_lstm_cell_backward_impl.default: _lstm_cell_backward,
}


def _hide_cudnn():
    """ATen never chooses cuDNN, while Python still reads the switch as it would on a GPU."""
    torch._C._set_cudnn_enabled(False)
    switch = {"enabled": True}
    torch._C._get_cudnn_enabled = lambda: switch["enabled"]
    torch._C._set_cudnn_enabled = lambda value: switch.update(enabled=value)
    prop = torch.backends.ContextProp(torch._C._get_cudnn_enabled, torch._C._set_cudnn_enabled)
    type(torch.backends.cudnn).enabled = prop
    torch._use_cudnn_rnn_flatten_weight = lambda: False


def hide_cudnn_rnn():
    """Where launches do nothing, cuDNN's batch norm is counted. ATen's own loop stands in for its RNNs."""
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        setattr(torch._VF, name, torch.backends.cudnn.flags(enabled=False)(getattr(torch._VF, name)))
    torch._use_cudnn_rnn_flatten_weight = lambda: False


def install():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    computed = {op: op for op in _COMPOSITE} | _BY_HAND
    for name in torch._C._dispatch_get_all_op_names():
        on_cpu = has_kernel(name, "CPU") or name.startswith("aten::_foreach")
        if name.startswith("aten::") and has_kernel(name, "CUDA") and on_cpu:
            packet, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            if not (op.is_view or packet.startswith(_LEFT_ALONE) or op in _THROUGH_CUBLAS):
                computed.setdefault(op, op)
    with warnings.catch_warnings(action="ignore"):  # that kernels are overridden
        for op, compute in computed.items():
            _library.impl(op, _fallback(op, compute), "CUDA")
        for op in (aten.empty.memory_format, aten.empty_strided.default):
            _library.impl(op, _poisoning(op), "CUDA", with_keyset=True)
    # This one would pass by the dispatcher, and so by the poison.
    torch._C._dynamo.guards._empty_strided_cuda = lambda size, stride, dtype: torch.empty_strided(
        size, stride, dtype=dtype, device="cuda"
    )
    _hide_cudnn()
    torch.cuda._sleep = lambda cycles: None
