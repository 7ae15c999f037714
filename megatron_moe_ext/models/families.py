"""Which layers are MoE in each model family that transformers, vLLM or SGLang serves.

A rule has a default only where those implementations agree on it, and an unknown family has no
rule, since a wrong one would shift every layer's routes.
"""

from collections.abc import Callable, Iterable
from functools import partial

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.models.hf_config import ModelConfig

Rule = Callable[[ModelConfig, range], Iterable[int]]


def _all(config: ModelConfig, layers: range) -> Iterable[int]:
    return layers


def _all_but_first(config: ModelConfig, layers: range) -> Iterable[int]:
    return layers[1:]


def _listed(config: ModelConfig, layers: range) -> Iterable[int]:
    return config.marked("mlp_layer_types", layers, ["sparse", "moe", "hash_moe"], ["dense"])


def _flagged(config: ModelConfig, layers: range) -> Iterable[int]:
    return config.marked("moe_layer_freq", layers, [1], [0])


def _dense_first(
    config: ModelConfig,
    layers: range,
    key: str = "first_k_dense_replace",
    default: int | None = None,
) -> Iterable[int]:
    return layers[config.number(key, default=default, least=0) :]


def _deepseek(config: ModelConfig, layers: range, default: int | None = None) -> Iterable[int]:
    later = _dense_first(config, layers, default=default)
    if isinstance(config.get("moe_layer_freq"), list):
        return sorted(set(later) & set(_flagged(config, layers)))
    step = config.number("moe_layer_freq", "route_every_n", default=1)
    return [n for n in later if n % step == 0]


def _except_listed(config: ModelConfig, layers: range) -> Iterable[int]:
    dense = config.numbers("mlp_only_layers")
    return [n for n in layers if n not in dense]


def _qwen(config: ModelConfig, layers: range) -> Iterable[int]:
    step = config.number("decoder_sparse_step", default=1)
    dense = config.numbers("mlp_only_layers", default=[])
    return [n for n in layers[step - 1 :: step] if n not in dense]


def _flint(config: ModelConfig, layers: range) -> Iterable[int]:
    return sorted(set(_except_listed(config, layers)) & set(_qwen(config, layers)))


def _llama4(config: ModelConfig, layers: range) -> Iterable[int]:
    step = config.number("interleave_moe_layer_step", default=1)
    moe = config.numbers("moe_layers", default=layers[step - 1 :: step])
    return [n for n in layers if n in moe]


def _ernie(config: ModelConfig, layers: range) -> Iterable[int]:
    # The vision model gives a pair for each, of which the first is for text.
    first = (config.numbers("moe_layer_start_index") or [0])[0]
    last = (config.numbers("moe_layer_end_index", default=[]) or [-1])[0]
    step = config.number("moe_layer_interval", default=1)
    return [n for n in layers[step - 1 :: step] if n >= first and (last == -1 or n <= last)]


def _jamba(config: ModelConfig, layers: range) -> Iterable[int]:
    offset = config.number("expert_layer_offset", least=0)
    return layers[offset :: config.number("expert_layer_period")]


def _gemma(config: ModelConfig, layers: range) -> Iterable[int]:
    return layers if config.get("enable_moe_block") is True else []


def _step(config: ModelConfig, layers: range) -> Iterable[int]:
    for key in ("moe_layers_enum", "moe_layer_list"):
        if config.has(key):
            return sorted(set(layers) & set(config.numbers(key)))
    return (_flagged if config.has("moe_layer_freq") else _dense_first)(config, layers)


def _nemotron_h(config: ModelConfig, layers: range) -> Iterable[int]:
    other = ["mamba", "attention", "linear_attention", "full_attention", "mlp"]
    for key in ("layers_block_type", "layer_types"):
        if config.has(key):
            return config.marked(key, layers, ["moe"], other)
    return config.marked("hybrid_override_pattern", layers, ["E"], ["M", "*", "-"])


def _nemotron4(config: ModelConfig, layers: range) -> Iterable[int]:
    moe = ["shortcut_moe_gdp", "shortcut_moe_attn"]
    return config.marked("layer_types", layers, moe, ["linear_attention", "mlp"])


_LONGCAT = "longcat_flash LongcatFlashForCausalLM LongcatFlashNgramForCausalLM"
_HASHING = "deepseek_v4 DeepseekV4ForCausalLM"

# Model types, and the architectures of models that bring their own code.
_NAMES: dict[Rule, str] = {
    _all: f"""aria_text dbrx deepseek_v41 diffusion_gemma_text flex_olmo gpt_oss granitemoe
        granitemoe_swa granitemoehybrid granitemoeshared hunyuan_v1_moe inkling2 inkling2_text
        interns2_mobius kolibri1 lara_mini mellum minimax minimax_m2 mixtral olmoe
        openai_privacy_filter phimoe qwen3_5_moe qwen3_5_moe_text qwen3_omni_moe_talker_text qwen4
        qwen4_exp qwen4_exp_text qwen4_moe qwen4_moe_text solar_open zaya AliceAIForCausalLM
        Grok1ForCausalLM Grok1ModelForCausalLM HunYuanMoEV1ForCausalLM
        InternS2PreviewForConditionalGeneration MiniCPMForCausalLM MixtralForCausalLM
        QuantMixtralForCausalLM SDARMoeForCausalLM XverseMoeForCausalLM {_LONGCAT} {_HASHING}""",
    _all_but_first: """hy_v4 hy_v4_flash hy_v4_flash_text hy_v4_flash_vl hy_v4_vl hy_v4_vl_text
        laguna""",
    _listed: "beam deepseek_ocr2_text ernie4_5_vl_moe_text muse_spark muse_spark_text",
    _flagged: """mimo_v2 mimo_v2_flash minimax_m3 minimax_m3_vl minimax_m3_vl_text
        MiMoV2ForCausalLM""",
    _dense_first: """bailing_hybrid bailing_moe_v2 bailing_moe_v3_vl bailingmm_moe_v2_lite dots1
        ernie5_5_moe exaone_moe glm4_moe glm4v_moe glm4v_moe_text hy_v3 minicpm5_moe param2moe
        sarvam_mla sarvam_moe BailingMoEForCausalLM BailingMoeForCausalLM BailingMoeV25ForCausalLM
        BailingMoeV2ForCausalLM BailingMoeV2_5ForCausalLM LLaDA2MoeModelLM PanguProMoEV2ForCausalLM
        PanguUltraMoEForCausalLM""",
    partial(_dense_first, default=0): "cohere2_moe",
    partial(_dense_first, key="num_dense_layers"): "afmoe lfm2_moe",
    partial(_dense_first, key="num_dense_blocks"): "ergo",
    partial(_dense_first, key="dense_mlp_idx", default=0): "inkling_mm_model inkling_text",
    _deepseek: """axk1 axk2 deepseek deepseek_v2 deepseek_v3 deepseek_v32 deepseek_vl_v2 dots3_note
        dots3_note_text gigachat3_5 gigachat4 glm4_moe_lite glm5_next glm5_next_text glm_moe_dsa
        kimi_k2 kimi_k25 kimi_linear kimi_vl mistral4 mistral_large4_text unlimited-ocr
        unlimited_ocr unlimited_ocr_text xing4_0 DeepseekV2ForCausalLM DeepseekV32ForCausalLM
        DeepseekV3ForCausalLM KimiK31ForConditionalGeneration KimiK3ForConditionalGeneration
        UnlimitedOCRV2ForCausalLM""",
    partial(_deepseek, default=0): "params.json",
    _qwen: """k2_horizon qwen2_moe qwen3_moe qwen3_next qwen3_omni_moe qwen3_omni_moe_text
        qwen3_vl_moe qwen3_vl_moe_text xllm InternS1ProForConditionalGeneration Qwen2MoeForCausalLM
        Qwen3MoeForCausalLM Qwen3NextForCausalLM""",
    _except_listed: "iquest_q1 kolibri1_1",
    _flint: "flint",
    _llama4: "llama4 llama4_text",
    _ernie: "ernie4_5_moe ernie4_5_vl_moe Ernie4_5_VLMoeForConditionalGeneration",
    _jamba: "jamba",
    _gemma: "gemma4 gemma4_text",
    _step: "step3_text step3_vl step3p5 step3p7 step5 step5_vl",
    _nemotron_h: "nemotron_h nemotron_h_puzzle",
    _nemotron4: "nemotron4_text",
}
RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}


def _family(config: ModelConfig) -> str | None:
    return next((name for name in config.names if name in RULES), None)


def count_layers(config: ModelConfig) -> int:
    """The decoder layers as engines number them."""
    family = _family(config) or ""
    if family in _LONGCAT.split():  # its num_hidden_layers counts each layer's two halves
        return config.number("num_layers")
    if RULES.get(family) is _nemotron_h:  # its num_hidden_layers is ignored, and often absent
        for key in ("layers_block_type", "layer_types", "hybrid_override_pattern"):
            if isinstance(config.get(key), list | tuple | str):
                return len(config.get(key))
    return config.number("num_hidden_layers", "n_layers")


def moe_layers(config: ModelConfig, layers: range) -> tuple[int, ...]:
    family = _family(config)
    if config.has("mlp_layer_types"):
        return tuple(_listed(config, layers))
    if family is None:
        name = config.names[0] if config.names else None
        raise MoeExtError(f"it is not known which layers of model type {name!r:.40} are MoE.")
    return tuple(RULES[family](config, layers))


def hash_layers(config: ModelConfig, layers: range) -> tuple[int, ...]:
    if config.has("mlp_layer_types"):
        return tuple(n for n in layers if config.get("mlp_layer_types")[n] == "hash_moe")
    if _family(config) in _HASHING.split():
        return tuple(layers[: config.number("num_hash_layers", "n_hash_layers", least=0)])
    return ()
