"""Each model family that the launcher loads, against transformers."""

import json

from tests.support import jobs, ranks

# isort: split
import numpy as np
import pytest
import torch

from megatron_moe_ext.launcher.settings import Job

_COMMON = dict(
    vocab_size=64,
    hidden_size=32,
    intermediate_size=24,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    num_experts_per_tok=2,
    initializer_range=0.2,
)
_QWEN = dict(num_experts=8, moe_intermediate_size=16)
_GRANITE = dict(embedding_multiplier=3.0, attention_multiplier=0.2, residual_multiplier=0.4)
FAMILIES = {
    "mixtral": dict(num_local_experts=8),
    "qwen2_moe": _QWEN | dict(shared_expert_intermediate_size=20, mlp_only_layers=[1]),
    "qwen3_moe": _QWEN | dict(head_dim=16, norm_topk_prob=False, tie_word_embeddings=True),
    "granitemoe": _GRANITE
    | dict(num_local_experts=8, logits_scaling=2.0, tie_word_embeddings=True),
}


def _save_with_rollouts(folder):
    from transformers import AutoConfig, AutoModelForCausalLM

    for family, settings in FAMILIES.items():
        torch.manual_seed(0)
        config = AutoConfig.for_model(family, **_COMMON, **settings)
        model, tokens = AutoModelForCausalLM.from_config(config), torch.randint(64, (24,))
        for vector in (parameter for parameter in model.parameters() if parameter.ndim == 1):
            vector.data += torch.randn_like(vector) / 5  # norms start at 1 and biases at 0
        model.save_pretrained(folder / family)
        logprobs = model(tokens[None]).logits[0, :-1].log_softmax(1).gather(1, tokens[1:, None])
        record = {
            "prompt_token_ids": tokens[:1].tolist(),
            "token_ids": tokens[1:].tolist(),
            "logprobs": logprobs[:, 0].tolist(),
            "routed_experts": np.tile([0, 1], (23, 2, 1)).tolist(),
        }
        (folder / family / "rollouts.json").write_text(json.dumps(record))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("families")
    ranks.run(1, _save_with_rollouts, folder)
    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_equal_those_of_transformers(family, saved):
    job = Job(
        model=saved / family,
        rollouts=[saved / family / "rollouts.json"],
        parallel={"tp": 2, "pp": 2, "ep": 2},
        plugin={"min_agreement": 0},
    )
    [result] = jobs.run(job)
    assert result["live"]["max_logprob_gap"] < 1e-4 < result["replay"]["max_logprob_gap"]
