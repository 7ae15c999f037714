"""Each MoE config class of the installed transformers, against the model that it builds."""

import contextlib
import importlib
import inspect
import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from packaging.version import Version

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.models.families import RULES
from megatron_moe_ext.models.shape import ModelShape

# A later release may add families. Those may be refused as unknown, but never be misread.
LATER = Version(transformers.__version__).release[:2] > (5, 27)
NOT_READ = {
    "doge": "its experts are rows of a product-key memory, of which no engine returns routes",
    "dots3_note_vision_encoder": "it routes image patches, and its layers differ in experts",
    "inkling2_loop_text": "layers run several times, so a token has more routes than layers",
    "jetmoe": "each layer has a second router, for attention",
    "nllb-moe": "encoder and decoder route different tokens",
    "switch_transformers": "encoder and decoder route different tokens",
    "vitpose_backbone": "it has no router: the data set picks the expert",
}

LAYERS = 7
# Each is given to the classes whose source names it. None is any family's default.
PATTERNS = {
    "first_k_dense_replace": 4,
    "num_dense_layers": 4,
    "num_dense_blocks": 4,
    "dense_mlp_idx": 4,
    "moe_layer_freq": 2,
    "decoder_sparse_step": 2,
    "mlp_only_layers": [3],
    "interleave_moe_layer_step": 3,
    "moe_layer_start_index": 2,
    "moe_layer_end_index": 4,
    "moe_layer_interval": 2,
    "expert_layer_period": 3,
    "expert_layer_offset": 2,
    "moe_layers_enum": "2,3,5",
    "hybrid_override_pattern": "M-E*EEM",
    "num_hash_layers": 2,
}
FLAGS = {"moe_layer_freq": [0, 1, 0, 0, 1, 1, 0]}
KINDS = ["sparse", "dense", "dense", "sparse", "sparse", "dense", "sparse"]
# What a class needs beside its defaults to build a MoE model of that depth.
SIZES = {"n_routed_experts": 12, "num_experts_per_tok": 3}
GEMMA = {"num_experts": 12, "top_k_experts": 3, "moe_intermediate_size": 32}
NEEDS = {
    "dbrx": {"ffn_config": {"moe_top_k": 3}, "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": SIZES | {"mlp_layer_types": KINDS},
    "deepseek_v2": SIZES,
    "diffusion_gemma_text": GEMMA,
    "dots1": SIZES | {"n_shared_experts": 1},
    "gemma4_text": GEMMA | {"enable_moe_block": True},
    "hunyuan_v1_moe": {"num_experts": 12, "moe_topk": [3] * LAYERS, "head_dim": 128},
    "lfm2_moe": {"layer_types": ["conv"] * LAYERS},
    "longcat_flash": {"num_hidden_layers": 2 * LAYERS},
    "minimax_m3_vl_text": FLAGS,
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 32},
    "qwen4_exp_text": {"layer_types": ["linear_attention"] * LAYERS},
}


def config_classes():
    """The classes that count experts, and those that are built around one of them."""
    root = Path(transformers.__file__).parent / "models"
    sources = {path: path.read_text("utf-8") for path in root.glob("*/configuration_*.py")}

    def defined(wanted):
        for path in sorted(path for path, text in sources.items() if wanted(text)):
            name = f"transformers.models.{path.parent.name}.{path.stem}"
            for item in vars(importlib.import_module(name)).values():
                if getattr(item, "__module__", "") == name and vars(item).get("model_type"):
                    yield item

    def counts_experts(kind):
        fields = [*inspect.signature(kind.__init__).parameters, *kind.sub_configs]
        return re.search(r"\b(\w*_experts|ffn_config)\b", " ".join(fields))

    moe = {k.model_type: k for k in defined(lambda text: "experts" in text) if counts_experts(k)}
    named = re.compile("|".join(f'"{name}"' for name in moe))
    around = defined(lambda text: "sub_configs" in text and named.search(text))
    around = {k.model_type: k for k in around if k.sub_configs and k.model_type not in moe}
    return moe, {name: k for name, k in around.items() if "assistant" not in name}  # draft models


MOE, WRAPPERS = config_classes()


def saved(config):
    return json.loads(config.to_json_string())


def model_class(config):
    if type(config) in transformers.MODEL_MAPPING:
        return transformers.MODEL_MAPPING[type(config)]
    module = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    models = [item for name, item in vars(module).items() if re.search("(?<!Trained)Model$", name)]
    return next(item for item in models if getattr(item, "config_class", None) is type(config))


def built_shape(config):
    """From the modules of the model, not from the config's layer pattern."""
    with torch.device("meta"):
        model = model_class(config)(config)
    stacks = [part for part in model.children() if isinstance(part, torch.nn.ModuleList)]
    layers = max(stacks, key=len)
    moe, hashed, sizes = set(), [], set()
    for number, layer in enumerate(layers):
        for block in (part for part in layer.modules() if "experts" in dict(part.named_children())):
            moe.add(number)
            hashed += [number] * any("Hash" in type(part).__name__ for part in block.children())
            sizes.add(router_sizes(block))
    [(experts, topk)] = sizes
    return ModelShape(len(layers), tuple(sorted(moe)), experts, topk, tuple(hashed))


def router_sizes(block):
    # LongCat's router has a bias for each id, also for those of experts with no weights.
    per_expert = [weight for weight in block.experts.parameters() if weight.ndim == 3]
    per_expert += [bias for name, bias in block.named_buffers() if name.endswith("correction_bias")]
    experts = max((part.shape[0] for part in per_expert), default=0) or block.experts.num_experts
    topk = next((part.top_k for part in block.modules() if hasattr(part, "top_k")), None)
    return experts, topk or block.router.config.top_k_experts  # Gemma's looks it up in forward


@pytest.fixture(autouse=True)
def no_initialisation(monkeypatch):
    monkeypatch.setattr(transformers.PreTrainedModel, "post_init", lambda self: None)


@contextlib.contextmanager
def excused(name):
    try:
        yield
    except Exception as error:
        if not LATER or name in RULES:
            raise
        pytest.skip(f"a new family that is refused, or that needs settings to build: {error}")


@pytest.mark.parametrize("name", sorted(MOE.keys() - NOT_READ.keys()))
def test_a_family_is_read_as_transformers_builds_it(name):
    kind, source = MOE[name], inspect.getsource(MOE[name])
    patterns = {key: value for key, value in PATTERNS.items() if re.search(rf"\b{key}\b", source)}
    plain = {"num_hidden_layers": LAYERS} | NEEDS.get(name, {})
    with excused(name):
        config = kind(**patterns | plain)
        wanted, shape = built_shape(config), ModelShape.from_hf(saved(config))
    assert shape == wanted and wanted.num_layers == LAYERS
    if "mlp_layer_types" not in saved(config) or "mlp_layer_types" in plain:
        return
    # Published files predate that list, and hold the keys from which transformers makes it.
    try:
        assert (
            ModelShape.from_hf(saved(config) | patterns | plain | {"mlp_layer_types": None})
            == wanted
        )
    except MoeExtError:
        assert name not in RULES or kind(**plain).mlp_layer_types == config.mlp_layer_types
    if "sparse" in config.mlp_layer_types:
        config = kind(**plain, mlp_layer_types=KINDS)
        assert ModelShape.from_hf(saved(config)) == built_shape(config)


@pytest.mark.parametrize("name", sorted(WRAPPERS))
def test_a_multimodal_config_is_read_as_its_language_model(name):
    with excused(name):
        config = WRAPPERS[name]()
        text = config.get_text_config()
        if text.model_type in NEEDS:  # its defaults build no MoE model
            text = type(text)(**{"num_hidden_layers": LAYERS} | NEEDS[text.model_type])
            config.text_config = text
        if text.model_type in MOE.keys() - NOT_READ.keys():
            assert ModelShape.from_hf(saved(config)) == built_shape(text)
        else:
            with pytest.raises(MoeExtError):
                ModelShape.from_hf(saved(config))


@pytest.mark.parametrize("name", sorted(MOE.keys() & NOT_READ.keys()))
def test_the_other_families_are_refused_with_the_remedy(name):
    with pytest.raises(MoeExtError, match="state the shape"):
        ModelShape.from_hf(saved(MOE[name]()))


def test_the_search_finds_the_classes():
    assert {"mixtral", "dbrx", "llama4_text", "nemotron_h", "switch_transformers"} <= MOE.keys()
    assert {"llama4", "qwen3_omni_moe"} <= WRAPPERS.keys()
