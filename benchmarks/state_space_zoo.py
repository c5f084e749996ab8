"""Swap each architecture of the installed transformers that has a selective scan or a delta rule.

    python benchmarks/state_space_zoo.py [mamba qwen3_5 ...]

Each is built small, and given a batch with padding. Under `state_space` it must give the stock logits,
gradients and generated tokens. Under a changed formula, decoding from the cache must give the logits of the
whole sequence, which differ from the stock ones.
"""

import copy
import re
import sys
from pathlib import Path

import torch
import transformers
from torch.testing import assert_close

import layerswap as ls

SIZES = {
    64: "vocab_size ngram_vocab_size_base",
    32: "hidden_size intermediate_size mamba_d_ssm ple_embed_dim",
    16: "moe_intermediate_size shared_intermediate_size shared_expert_intermediate_size"
    " moe_shared_expert_intermediate_size head_dim mamba_d_head mamba_head_dim linear_value_head_dim",
    8: "state_size mamba_d_state ssm_state_size linear_key_head_dim linear_head_dim chunk_size"
    " mamba_chunk_size kv_lora_rank q_lora_rank adapter_rank hc_lowrank",
    4: "num_heads mamba_n_heads mamba_num_heads linear_num_value_heads linear_num_heads num_experts"
    " num_local_experts n_routed_experts",
    2: "num_hidden_layers num_attention_heads num_key_value_heads linear_num_key_heads n_groups"
    " mamba_n_groups num_experts_per_tok num_experts_per_token n_mamba_heads attn_layer_period",
    1: "num_expert_group topk_group attn_layer_offset",
}
OTHERWISE = {
    "bamba": {"attn_layer_indices": [1]},
    "falcon_h1": {"mamba_d_head": 8},
    "mamba": {"intermediate_size": 64},
    "falcon_mamba": {"intermediate_size": 64},
    "nemotron_h": {"layers_block_type": ["linear_attention", "full_attention"]},
    "qwen4_exp": {"indexer_n_heads": 2, "indexer_head_dim": 16, "indexer_kv_heads": 1}
    | {"indexer_budget": 8, "indexer_compress_ratio": 2},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]},
    # Its own code limits `dt` for a prompt, but not for one token.
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"], "time_step_min": 1e-9},
}


@ls.ssm(params={"gain": ls.Param(init=lambda gain: gain.uniform_(20, 40))})
def loud_ssm(u, h, layer):
    h = torch.tanh(torch.exp(layer.dt * layer.A) * h + layer.gain * layer.dt * u * layer.B)
    return layer.gain * (h * layer.C).sum(), h


CHANGED = [{"use": formula, "optional": True} for formula in (loud_ssm, ls.builtin.comba)]


def architectures():
    files = sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    calls = re.compile("selective_scan|chunk_scan|gated_delta_rule|chunk_kda")
    return [file.parent.name for file in files if calls.search(file.read_text())]


def small(name, **sizes):
    """With a head for the next token, if transformers has one for the text model alone."""
    model_type = next(one for one in (f"{name}_text", name) if one in transformers.CONFIG_MAPPING)
    usual = transformers.AutoConfig.for_model(model_type).to_dict()
    settings = {key: size for size, keys in SIZES.items() for key in keys.split() if key in usual}
    if "qk_rope_head_dim" in usual:  # which decides it
        settings.pop("head_dim", None)
    if attention := [kind for kind in usual.get("layer_types") or () if kind != "linear_attention"]:
        settings["layer_types"] = ["linear_attention", min(attention)]
    elif name == "granitemoehybrid":
        settings["layer_types"] = ["linear_attention", "full_attention"]
    settings |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(model_type, **settings | OTHERWISE.get(name, {}) | sizes)
    has_head = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    torch.manual_seed(0)
    return (transformers.AutoModelForCausalLM if has_head else transformers.AutoModel).from_config(config)


def padded_batch():
    tokens = torch.randint(3, 64, (2, 19), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(tokens)
    tokens[1, :4] = mask[1, :4] = 0
    return {"input_ids": tokens, "attention_mask": mask}


def trained(model, batch):
    """The logits, and all gradients as one vector."""
    logits = model.train()(**batch, use_cache=False)[0]
    loss = (logits.sin() * batch["attention_mask"][..., None]).sum()
    grads = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    return logits * batch["attention_mask"][..., None], torch.cat([grad.flatten() for grad in grads])


def assert_near(actual, expected):
    assert_close(actual, expected, rtol=0, atol=2e-4 * expected.abs().max().item())


def check(name):
    stock, batch = small(name), padded_batch()
    same, changed = (
        ls.swap_layers(copy.deepcopy(stock), use, strict=True) for use in ("state_space", CHANGED)
    )
    for actual, expected in zip(trained(same, batch), trained(stock, batch), strict=True):
        assert_near(actual, expected)
    assert (trained(changed, batch)[0] - trained(stock, batch)[0]).abs().max() > 0.01
    if stock.can_generate():
        how = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}
        assert torch.equal(same.eval().generate(**batch, **how), stock.eval().generate(**batch, **how))
        prompt = batch["input_ids"][:1]
        decoded = changed.eval().generate(prompt, **how, output_logits=True, return_dict_in_generate=True)
        whole = changed(decoded.sequences[:, :-1], use_cache=False).logits[:, -5:]
        assert_near(torch.stack(decoded.logits, 1), whole)
    rows = [*ls.report(same), *ls.report(changed)]
    assert rows and all(row.backend == "cpp" for row in rows)
    return rows[0].kind


if __name__ == "__main__":
    failures = 0
    for name in sys.argv[1:] or architectures():
        try:
            print(f"{name:<18}{check(name):<12}ok", flush=True)
        except Exception as error:
            failures += 1
            print(f"{name:<18}{type(error).__name__}: {str(error)[:300]}", flush=True)
    sys.exit(bool(failures))
