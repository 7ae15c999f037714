"""From a job's settings to those of a small model that these ranks can run."""

import dataclasses
import math
import re
from typing import Any

from megatron_moe_ext.verify.job import SIZES, VPP, Job, ranks_needed

# Patterns, because each release of Megatron adds names. Whatever they take away is reported.
_NOT_BUILT = (
    r"dropout$|jitter|hash|cuda_graph|^tp_comm_overlap$|_fsdp$|sharding_strategy|_cp_layout$|mrope"
    r"|(hybrid|dynamic)_context_parallel|is_hybrid_model|attention_(variant|freq)|heterogeneous"
    r"|use_cpu_initialization|meta_device|config_logger_dir"
)
_BY_LAYER = (
    r"^num_layers_(in|at)_|pipeline_model_parallel_layout|^account_for_|_freq$|mtp_standalone"
    r"|first_last_layers|compress_ratios"
)
_BY_RANK = r"hierarchical_context|cp_comm_type|num_distributed_optimizer|microbatch_group_size"
_BY_STAGE = r"^virtual_pipeline|^overlap_p2p|^defer_embedding|^num_layers_in_|_parallel_layout$"
_NEEDS_TE = (
    r"fp[48]|fus(e|ion)|(^|_)te_|grouped|kitchen|offload|wgrad(_compute)?$|persist_layer_norm"
    r"|window_|moe_latent_size|qk_clip|log_max_attention|zero_centered|batch_invariant"
)
_TE_RECOMPUTES = ("moe_act", "layernorm", "mla_up_proj")
_NEEDS_GPU = r"enable_deepep|nccl|comm_backend|symmetric|scatter_with_fp32|paged_stash"
_WIDTHS = r"(hidden|intermediate|bucket)_size$|_heads$|query_groups|kv_channels|lora_rank|head_dim"
_CPU_WIDTH, _CPU_TOKENS = 256, 128  # the most that a CPU takes


@dataclasses.dataclass(frozen=True)
class Plan:
    """`job` is the one to run. `changes` says, by reason, how it differs from the user's."""

    job: Job
    changes: dict[str, list[str]]


class _Settings(dict[str, Any]):
    """Megatron's settings, which note each change under the present `reason`."""

    reason: str
    changes: dict[str, list[str]]

    def note(self, change: str) -> None:
        self.changes.setdefault(self.reason, []).append(change)

    def drop(self, pattern: str) -> None:
        for key in [key for key in self if re.search(pattern, key)]:
            if (value := self.pop(key)) and value not in ("none", "no_shard"):
                self.note(key)

    def change(self, key: str, value: object) -> None:
        if self.get(key, value) != value:
            self.note(f"{key} {self[key]} -> {value}")
        self[key] = value

    def cap(self, key: str, most: int) -> None:
        if (self.get(key) or 0) > most:
            self.change(key, most)


def _fit_layout(settings: _Settings, ranks: int) -> None:
    sizes = {key: settings.get(key, 1) for key in SIZES.values()}
    while ranks % ranks_needed(sizes):
        key = max(sizes, key=sizes.__getitem__)
        sizes[key] = max(part for part in range(1, sizes[key]) if sizes[key] % part == 0)
    if any(settings.get(key, 1) != size for key, size in sizes.items()):
        settings.drop(_BY_RANK)
    if sizes[SIZES["pp"]] < settings.get(SIZES["pp"], 1):
        settings.drop(_BY_STAGE if sizes[SIZES["pp"]] == 1 else _BY_LAYER)
    if SIZES["ep"] not in settings:
        most = ranks // (sizes[SIZES["pp"]] * sizes[SIZES["etp"]])
        sizes[SIZES["ep"]] = math.gcd(most, settings.get("num_moe_experts", 0))
    for key, size in sizes.items():
        settings.change(key, size)
    if settings[SIZES["tp"]] == 1:
        settings.drop("^sequence_parallel$|distribute_saved_activations")


def _small(settings: dict[str, Any], gpu: bool) -> dict[str, Any]:
    """What is left out. On a GPU it is as small as the kernels of FP8 and DeepEP allow."""
    etp, _, tp, _, ep = (settings[key] for key in SIZES.values())
    width = 1024 if gpu else 32
    dtype = "bfloat16" if settings.get("bf16") else "float16" if settings.get("fp16") else "float32"
    small = {
        "hidden_size": width * tp,
        "num_attention_heads": (8 if gpu else 2) * tp,
        "ffn_hidden_size": width * tp * etp,
        "num_moe_experts": 4 * ep,
        "sequence_parallel": tp > 1,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bucket_size": 4 * width**2,
    }
    if settings.get("multi_latent_attention") and not gpu:
        keys = "q_lora_rank kv_lora_rank qk_head_dim qk_pos_emb_head_dim v_head_dim"
        small |= dict.fromkeys(keys.split(), 8 * tp)
    return small


def scale(job: Job, ranks: int, *, gpu: bool, has_te: bool) -> Plan:
    settings = _Settings({key: value for key, value in job.megatron.items() if value is not None})
    settings.changes = {"Not in the job file": list(job.left_out)} if job.left_out else {}

    settings.reason = "Not in verify's model"
    settings.drop(_NOT_BUILT)
    settings.update(hidden_dropout=0.0, attention_dropout=0.0, perform_initialization=True)

    settings.reason = f"Scaled to {ranks} ranks"
    _fit_layout(settings, ranks)

    settings.reason = "Scaled to a few layers"
    layers = 2 * settings[SIZES["pp"]] * settings.get(VPP, 1)
    if settings.setdefault("num_layers", layers) > max(layers, 4):
        settings.change("num_layers", layers)
        settings.drop(_BY_LAYER)
        settings.cap("recompute_num_layers", 2)
        settings.cap("cpu_offloading_num_layers", 1)

    # Transformer Engine has no fp32 attention for CP or packed sequences.
    fused = job.packed or settings[SIZES["cp"]] > 1
    lacks_kernel = fused and not (settings.get("bf16") or settings.get("fp16"))
    settings.reason = "Needs Transformer Engine on a GPU, and 16 bits"
    settings.setdefault("transformer_impl", "transformer_engine")
    if not (gpu and has_te) or lacks_kernel:
        settings.change("transformer_impl", "local")
        settings.drop(_NEEDS_TE)
        if modules := settings.get("recompute_modules"):
            settings.change("recompute_modules", [m for m in modules if m not in _TE_RECOMPUTES])

    tokens, per_rank = job.tokens, 128 if gpu else 16  # FP8 takes blocks of 128 rows
    if not gpu:
        settings.reason = "Needs a GPU"
        settings.note("kernels, streams, NCCL, peak memory and the cluster's real times")
        settings.drop(_NEEDS_GPU)
        if settings.get("moe_token_dispatcher_type") == "flex":
            settings.change("moe_token_dispatcher_type", "alltoall")
        settings.reason, tokens = "Scaled to a CPU", min(tokens, _CPU_TOKENS)
        if any(size > _CPU_WIDTH for key, size in settings.items() if key.endswith("hidden_size")):
            if shared := settings.get("moe_shared_expert_intermediate_size"):
                shared = 32 * settings[SIZES["tp"]]
            settings.drop(_WIDTHS)
            settings["moe_shared_expert_intermediate_size"] = shared
    tokens += -tokens % (per_rank * settings[SIZES["tp"]] * settings[SIZES["cp"]])
    megatron = _small(settings, gpu) | settings
    return Plan(dataclasses.replace(job, megatron=megatron, tokens=tokens), settings.changes)
