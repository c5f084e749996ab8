"""The scan functions that `mamba_ssm`, flash-linear-attention and transformers publish."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from layerswap.kinds.scan import delta, selective

PACKAGES = ("mamba_ssm", "fla")  # whose functions are hand-written kernels
PACKING = ("seq_idx", "cu_seqlens")


@dataclass(frozen=True)
class Form:
    """How to read the arguments of one function. Those that it understands are the `adapter`'s keywords."""

    kind: str
    adapter: Callable[..., Any]
    # The axes of each tensor in a trial call. Without them, the function stands for most of a layer.
    example: Mapping[str, str] | None = None
    renamed: str = ""  # as "theirs=ours"
    ignored: str = ""  # these only tune a kernel
    refused: str = ""  # a call that sets one of these cannot be taken over

    @cached_property
    def keywords(self) -> dict[str, inspect.Parameter]:
        return dict(list(inspect.signature(self.adapter).parameters.items())[1:])

    @cached_property
    def names(self) -> dict[str, str | None]:
        """Our name for each argument that a version may have. It is None for one that is ignored."""
        own = {name: name for name in (*self.keywords, *self.refused.split())}
        return {
            **own,
            **dict.fromkeys(self.ignored.split()),
            **dict(pair.split("=") for pair in self.renamed.split()),
        }


_SCAN = Form(
    "ssm",
    selective.selective_scan,
    {"u": "bdt", "delta": "bdt", "A": "dn", "B": "bnt", "C": "bnt", "D": "d", "z": "bdt", "delta_bias": "d"},
    renamed="hidden_states=u dt=delta",
    ignored="use_mambapy use_associative_scan",
)
_CHUNK_SCAN = Form(
    "ssm",
    selective.chunk_scan,
    {"x": "bthd", "dt": "bth", "A": "h", "B": "btgn", "C": "btgn", "D": "h", "z": "bthd", "dt_bias": "h"}
    | {"initial_states": "bhdn"},
    renamed="hidden_states=x",
    ignored="chunk_size",
    refused="return_varlen_states",
)
_UPDATE = Form(
    "ssm",
    selective.state_update,
    {
        "state": "bdn",
        "x": "bd",
        "dt": "bd",
        "A": "dn",
        "B": "bn",
        "C": "bn",
        "D": "d",
        "z": "bd",
        "dt_bias": "d",
    },
    renamed="hidden_states=x",
    refused="state_batch_indices",
)
_UPDATE_OF_HEADS = replace(
    _UPDATE,
    example={"state": "bhdn", "A": "hdn", "B": "bgn", "C": "bgn", "D": "hd", "dt_bias": "hd"}
    | dict.fromkeys(("x", "dt", "z"), "bhd"),
)
_MAMBA = Form(
    "ssm",
    selective.whole_mamba,
    ignored="checkpoint_lvl b_c_dt_rms_eps",
    refused="B C B_proj_bias C_proj_bias b_rms_weight c_rms_weight dt_rms_weight",
)
_MAMBA2 = Form("ssm", selective.whole_mamba2, ignored="chunk_size")
_DELTA = Form(
    "delta_rule",
    delta.delta_rule,
    {"q": "bthn", "k": "bthn", "v": "bthd", "g": "bth", "beta": "bth", "initial_state": "bhnd"},
    renamed="query=q key=k value=v transpose_state_layout=state_v_first",
    ignored="chunk_size chunk_indices cu_seqlens_cpu disable_recompute safe_gate max_num_seqs",
    refused="gk gv head_first cp_context return_intermediate_states use_graph",
)
_DELTA_BY_KEY = replace(_DELTA, example={**(_DELTA.example or {}), "g": "bthn"})

FORMS = {
    name: form
    for names, form in (
        ("selective_scan_fn selective_scan_ref mamba_selective_scan", _SCAN),
        ("mamba_chunk_scan_combined mamba2_chunk_scan", _CHUNK_SCAN),
        ("selective_state_update selective_state_update_ref mamba_selective_state_update", _UPDATE),
        ("mamba2_selective_state_update", _UPDATE_OF_HEADS),
        ("mamba_inner_fn", _MAMBA),
        ("mamba_split_conv1d_scan_combined mamba2_split_conv1d_scan_combined", _MAMBA2),
        ("chunk_gated_delta_rule fused_recurrent_gated_delta_rule", _DELTA),
        ("torch_chunk_gated_delta_rule torch_recurrent_gated_delta_rule", _DELTA),
        ("chunk_delta_rule fused_recurrent_delta_rule", _DELTA),
        ("chunk_kda fused_recurrent_kda", _DELTA_BY_KEY),
        ("chunk_kimi_delta_attention recurrent_kimi_delta_attention", _DELTA_BY_KEY),
    )
    for name in names.split()
}
