"""Configs as their makers publish them, and as vLLM's and SGLang's model code reads them."""

import json
import random

import pytest

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.models.shape import ModelShape, as_shape
from tests.unit.test_read_files import mutated

EVERY = (0, 1, 2, 3, 4, 5)
SIZES = {"num_hidden_layers": 6, "num_experts": 8, "num_experts_per_tok": 2}
ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 2}
STEP = {"num_hidden_layers": 6, "moe_num_experts": 8, "moe_top_k": 2}
ERNIE = {"num_hidden_layers": 6, "moe_k": 2, "moe_layer_interval": 1}
BLOCKS = ["mamba", "moe", "attention", "mlp", "moe", "mamba"]
PUZZLE = [{"block_type": kind} | (ROUTED if kind == "moe" else {}) for kind in BLOCKS]
SHORTCUT = ["mlp", "shortcut_moe_gdp", "linear_attention", "shortcut_moe_attn", "mlp", "mlp"]


def typed(name, *parts, **settings):
    return {"model_type": name, **{k: v for part in parts for k, v in part.items()}, **settings}


def remote(architecture, **settings):
    return typed("unheard_of", SIZES, architectures=[architecture], **settings)


# Each has 6 layers and top-2 of 8 experts.
CONFIGS = {
    "Nemotron-3": (typed("nemotron_h", SIZES, hybrid_override_pattern="ME*-EM"), (1, 4)),
    "Nemotron-3, no count": (typed("nemotron_h", ROUTED, layers_block_type=BLOCKS), (1, 4)),
    "Nemotron Puzzle": (
        typed("nemotron_h_puzzle", layers_block_type=BLOCKS, block_configs=PUZZLE),
        (1, 4),
    ),
    "Nemotron-4": ({"text_config": typed("nemotron4_text", SIZES, layer_types=SHORTCUT)}, (1, 3)),
    "Llama-4": (
        typed("llama4", text_config=typed("llama4_text", SIZES, interleave_moe_layer_step=2)),
        (1, 3, 5),
    ),
    "Gemma-4": (
        typed("gemma4_text", num_hidden_layers=6, num_experts=8, top_k_experts=2)
        | {"enable_moe_block": True},
        EVERY,
    ),
    "ERNIE-4.5": (
        typed("ernie4_5_moe", ERNIE, moe_num_experts=8, moe_layer_start_index=3),
        (3, 4, 5),
    ),
    "ERNIE-4.5-VL": (
        typed("ernie4_5_moe_vl", ERNIE, moe_num_experts=[8, 8], moe_layer_start_index=[1, 2])
        | {"moe_layer_end_index": [7, 4]}
        | {"architectures": ["Ernie4_5_VLMoeForConditionalGeneration"]},
        (1, 2, 3, 4, 5),
    ),
    "Hunyuan": (
        typed("hunyuan_v1_moe", num_hidden_layers=6, num_experts=8, moe_topk=[2] * 6),
        EVERY,
    ),
    "Hunyuan 3": (typed("hy_v3", SIZES, first_k_dense_replace=2), (2, 3, 4, 5)),
    "LongCat, which has no type": (
        {"architectures": ["LongcatFlashForCausalLM"], "num_layers": 6, "moe_topk": 2}
        | {"n_routed_experts": 5, "zero_expert_num": 3},
        EVERY,
    ),
    "MiMo-V2": (typed("mimo_v2_flash", SIZES, moe_layer_freq=[0, 1, 1, 0, 1, 1]), (1, 2, 4, 5)),
    "Step-3": (typed("step3_text", STEP, moe_layers_enum="2,3,4"), (2, 3, 4)),
    "Step-5": (typed("step5", STEP, moe_layer_list=[4, 5]), (4, 5)),
    "Ling": (remote("BailingMoeV2ForCausalLM", first_k_dense_replace=4), (4, 5)),
    "a renamed DeepSeek": (remote("DeepseekV3ForCausalLM", first_k_dense_replace=5), (5,)),
    "IQuest": (typed("iquest_q1", SIZES, mlp_only_layers=[0, 2]), (1, 3, 4, 5)),
    "InternVL": (typed("internvl_chat", llm_config=typed("qwen3_moe", SIZES)), EVERY),
    "Kimi-VL": (typed("kimi_vl", text_config=SIZES | {"first_k_dense_replace": 5}), (5,)),
    "DeepSeek-VL2": (
        typed("deepseek_vl_v2", language_config=SIZES | {"first_k_dense_replace": 3}),
        (3, 4, 5),
    ),
    "Mistral's params.json": (
        {
            "dim": 64,
            "n_layers": 6,
            "moe": ROUTED | {"first_k_dense_replace": 1, "route_every_n": 2},
        },
        (2, 4),
    ),
}


@pytest.mark.parametrize(("config", "layers"), CONFIGS.values(), ids=CONFIGS)
def test_published_forms(config, layers):
    assert ModelShape.from_hf(config) == ModelShape(6, layers, 8, 2)


@pytest.mark.parametrize(
    "config",
    [
        typed("deepseek_v4", SIZES, num_hash_layers=2),
        remote("DeepseekV4ForCausalLM", num_hash_layers=2),
        typed("deepseek_v4", SIZES, mlp_layer_types=["hash_moe"] * 2 + ["moe"] * 5),
    ],
)
def test_deepseek_v4_has_hash_layers(config):
    assert ModelShape.from_hf(config) == ModelShape(6, EVERY, 8, 2, hash_layers=(0, 1))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (remote("NewForCausalLM", first_k_dense_replace=1), "model type 'unheard_of'"),
        (typed("beam", SIZES), "no mlp_layer_types"),  # vLLM's default is not SGLang's
        (typed("flint", SIZES), "no mlp_only_layers"),
        (typed("deepseek_v4", SIZES), "no num_hash_layers"),
        (typed("gemma4_text", SIZES, enable_moe_block=False), "every layer dense"),
        (typed("nemotron_h", SIZES, hybrid_override_pattern="ME?EME"), "is 'ME.EME'"),
        (typed("mimo_v2", SIZES, moe_layer_freq=[0, 1]), "each of the 6 layers"),
        (typed("hunyuan_v1_moe", SIZES, moe_topk=[2, 2, 2, 2, 2, 1]), r"gives \[2, 1\]"),
        (CONFIGS["Nemotron Puzzle"][0] | {"num_experts_per_tok": 3}, r"gives \[3, 2\]"),
        (typed("step3p5", STEP, moe_layers_enum="3-5"), "moe_layers_enum is '3-5'"),
        (typed("mixtral", SIZES, num_experts_per_tok=10**3000), "a top-k that fits"),
    ],
    ids=range(11),
)
def test_what_a_config_leaves_open_is_not_guessed(tmp_path, config, cause):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(MoeExtError, match=f"config.json: .*{cause}.*state the shape") as error:
        as_shape(tmp_path)
    assert len(str(error.value)) < 2000


def test_a_damaged_config_raises_only_our_error():
    rng, refused = random.Random(0), 0
    for config, _ in list(CONFIGS.values()) * 100:
        try:
            shape = ModelShape.from_hf(mutated(config, rng))
            assert set(shape.moe_layers) <= set(range(shape.num_layers))
        except MoeExtError as error:
            refused += len(str(error)) < 2000
    assert refused > 1000


def test_a_stated_shape_takes_any_collection_of_layers():
    assert as_shape(ModelShape(6, range(3, 6), 8, 2, [4, 3])) == ModelShape(
        6, (3, 4, 5), 8, 2, (3, 4)
    )


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ((6, 5, 8, 2), "moe_layers is 5"),
        ((6, range(1, 7), 8, 2), "layers below 6"),
        ((6, range(10**15), 8, 2), "layers below 6"),
        ((6, [0, 1, 1, 1, 1, 1], 8, 2), "each once"),
        ((6, [], 8, 2), "at least one MoE layer"),
        ((6, EVERY, 2, 8), "top-8 of 2 experts"),
        (("6", EVERY, 8, 2), "num_layers is '6'"),
    ],
)
def test_a_stated_shape_is_checked(sizes, cause):
    with pytest.raises(MoeExtError, match=f"the model's shape: .*{cause}"):
        as_shape(ModelShape(*sizes))
