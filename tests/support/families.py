"""Small checkpoints of each family that the launcher loads, made and scored by transformers."""

import json

import numpy as np
import torch

TOKENS = torch.randint(64, (96,), generator=torch.Generator().manual_seed(0))

_COMMON = dict(
    vocab_size=64,
    hidden_size=32,
    intermediate_size=24,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    num_experts_per_tok=2,
    initializer_range=0.2,
    max_position_embeddings=256,
)
_QWEN = dict(num_experts=8, moe_intermediate_size=12)
_QWEN3 = _QWEN | dict(model_type="qwen3_moe", head_dim=16)
_MIXTRAL = dict(model_type="mixtral", num_local_experts=8)
_GRANITE = dict(
    model_type="granitemoe",
    num_local_experts=8,
    embedding_multiplier=3.0,
    attention_multiplier=0.2,
    residual_multiplier=0.4,
    logits_scaling=3.0,
    tie_word_embeddings=True,
)
_SIGMOID = dict(
    n_routed_experts=8,
    moe_intermediate_size=12,
    first_k_dense_replace=1,
    routed_scaling_factor=2.5,
    n_group=1,
    topk_group=1,
)
_LATENT = _SIGMOID | dict(
    model_type="deepseek_v3",
    num_key_value_heads=4,
    q_lora_rank=20,
    kv_lora_rank=12,
    qk_nope_head_dim=6,
    qk_rope_head_dim=16,
    v_head_dim=10,
)


def _yarn(**settings):
    """`TOKENS` reaches three times past the original length."""
    common = dict(rope_type="yarn", rope_theta=100.0, original_max_position_embeddings=32)
    return dict(rope_parameters=common | dict(factor=8.0) | settings)


# A name that ends in "fused" is saved with transformers' own fused experts.
MODELS = {
    "mixtral": _MIXTRAL,
    "mixtral-yarn-fused": _MIXTRAL
    | dict(head_dim=8)
    | _yarn(attention_factor=1.5, truncate=False, beta_fast=3),
    "qwen2": _QWEN
    | dict(model_type="qwen2_moe", shared_expert_intermediate_size=20, mlp_only_layers=[1]),
    "qwen3": _QWEN3 | dict(norm_topk_prob=False, tie_word_embeddings=True),
    "qwen3-yarn-fused": _QWEN3 | _yarn(),
    "granite": _GRANITE,
    "granite-fused": _GRANITE,
    "glm4-yarn": _SIGMOID
    | dict(model_type="glm4_moe", head_dim=16)
    | _yarn(partial_rotary_factor=0.5, mscale=1.0, mscale_all_dim=0.5),
    "deepseek-yarn": _LATENT
    | dict(n_group=4, topk_group=2, num_experts_per_tok=4)
    | _yarn(mscale=1.0, mscale_all_dim=1.0),
    "deepseek-no-q-rank-fused": _LATENT | dict(q_lora_rank=None, n_shared_experts=2),
    "kimi-yarn": _LATENT
    | dict(rms_norm_eps=1e-2)
    | _yarn(beta_fast=1.0, beta_slow=1.0, mscale=1.3, mscale_all_dim=0.7),
}


def edit_config(folder, drop=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: config[k] for k in config.keys() - drop}))


def logprobs(model):
    with torch.no_grad():
        logits = model(TOKENS[None]).logits[0, :-1].float()
    return logits.log_softmax(1).gather(1, TOKENS[1:, None])[:, 0]


def load(folder):
    """In transformers, which must find every tensor. It knows Kimi-K2 as a DeepSeek-V3."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = json.loads((folder / "config.json").read_text().replace("kimi_k2", "deepseek_v3"))
    model, info = AutoModelForCausalLM.from_pretrained(
        folder, config=AutoConfig.for_model(**config), dtype=torch.float32, output_loading_info=True
    )
    assert not info["missing_keys"] and not info["mismatched_keys"], info
    return model


def write_rollouts(folder, model):
    routes = np.arange(model.config.num_experts_per_tok)
    record = {
        "prompt_token_ids": TOKENS[:1].tolist(),
        "token_ids": TOKENS[1:].tolist(),
        "logprobs": logprobs(model).tolist(),
        "routed_experts": np.tile(routes, (len(TOKENS) - 1, 2, 1)).tolist(),
    }
    (folder / "rollouts.json").write_text(json.dumps(record))


def save_all(root):
    from transformers import AutoConfig, AutoModelForCausalLM

    for name, settings in MODELS.items():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**_COMMON | settings))
        for vector in (tensor for tensor in model.state_dict().values() if tensor.ndim == 1):
            vector += torch.randn_like(vector) / 5  # norms start at 1 and biases at 0
        fused = name.endswith("fused")
        model.save_pretrained(root / name, save_original_format=not fused, max_shard_size="40KB")
        write_rollouts(root / name, model)
    # The published config has these older spellings.
    rope = dict(MODELS["kimi-yarn"]["rope_parameters"])
    older = dict(rope_theta=rope.pop("rope_theta"), rope_scaling=rope | {"type": "yarn"})
    del older["rope_scaling"]["rope_type"]
    drop = ("rope_parameters", "rope_interleave", "head_dim", "qk_head_dim")
    edit_config(root / "kimi-yarn", drop, model_type="kimi_k2", **older)
