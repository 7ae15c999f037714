"""The plugin's settings."""

import dataclasses
import os
from typing import Annotated, Literal

from pydantic import Field
from pydantic.dataclasses import dataclass

from megatron_moe_ext.checks import MAX_RANKS, MAX_SLOTS
from megatron_moe_ext.diagnosis.finding import Cause
from megatron_moe_ext.diagnosis.verdict import MAX_K3
from megatron_moe_ext.errors import MoeExtError, naming
from megatron_moe_ext.files import local_path
from megatron_moe_ext.placement.cluster import check_groups
from megatron_moe_ext.placement.dispatch import Rule
from megatron_moe_ext.settings import KNOWN_KEYS_ONLY, Count, LocalPath, Share, Size, load_settings
from megatron_moe_ext.stats.files import parse_step_range


@dataclass(frozen=True, kw_only=True, config=KNOWN_KEYS_ONLY)
class PlacementConfig:
    """The expert placement that training keeps up to date for the inference engine."""

    num_ranks: Annotated[Size, Field(le=MAX_RANKS)]
    num_slots: Annotated[Size, Field(le=MAX_SLOTS)]
    num_nodes: Size | None = None
    num_groups: Size = 1
    interval: Size = 10
    path: LocalPath | None = None
    format: Literal["sglang", "trtllm", "ascend", "fastdeploy"] = "sglang"
    dispatch: Rule | None = None
    tp_size: Size = 1

    def __post_init__(self) -> None:
        check_groups(self.num_groups, self.num_nodes)


@dataclass(frozen=True, kw_only=True, config=KNOWN_KEYS_ONLY)
class Config:
    """The plugin's settings, which the manual's Settings page describes.

    A bad value raises pydantic's `ValidationError`, which is a `ValueError`.
    """

    spare_experts_per_rank: Count = 0
    min_balancing_gain: Share = 0.02
    balance_for: Literal["time", "tokens"] = "time"
    replica_memory_mb: Size | None = None
    near_link_mb_s: Size | None = None
    far_link_mb_s: Size | None = None
    expert_gflops: Size | None = None
    ranks_per_node: Size | None = None
    run_log_path: LocalPath | None = None
    statistics_path: LocalPath | None = None
    statistics_steps: str | None = None
    first_step: Count = 0
    placement: PlacementConfig | None = None
    min_agreement: Share = 0.5
    ignored_causes: tuple[Cause, ...] = ()
    max_fallback_fraction: Share = 0.1
    max_k3: Annotated[float, Field(gt=0)] = MAX_K3
    strict: bool = False
    fast_dispatch: bool = True
    dump_path: LocalPath | None = None
    verify_job_path: LocalPath | None = None

    def __post_init__(self) -> None:
        if self.statistics_steps is not None:
            parse_step_range(self.statistics_steps)


# Ranks must agree on these to make the same collective calls, and on the next for balancing.
SHARED_KEYS = [
    "min_agreement",
    "ignored_causes",
    "max_fallback_fraction",
    "max_k3",
    "strict",
    "fast_dispatch",
]
BALANCING_KEYS = [
    "spare_experts_per_rank",
    "min_balancing_gain",
    "balance_for",
    "replica_memory_mb",
    "near_link_mb_s",
    "far_link_mb_s",
    "expert_gflops",
    "ranks_per_node",
]


def resolve_config(source: object) -> Config | None:
    """The settings that `source` and the environment ask for, or None if neither asks for any."""
    if source is None:
        source = os.environ.get("MOE_EXT_CONFIG") or None
    config = Config() if source is None else load_settings(Config, source)
    steps = config.statistics_steps or os.environ.get("EXPERT_STATISTIC_ITER_RANGE")
    if steps:
        with naming("EXPERT_STATISTIC_ITER_RANGE"):
            parse_step_range(steps)
        path = config.statistics_path or os.getenv("EXPERT_STATISTIC_PATH") or "expert_statistic"
        with naming("EXPERT_STATISTIC_PATH"):
            path = local_path(path)
        config = dataclasses.replace(config, statistics_steps=steps, statistics_path=path)
    log, files = config.run_log_path, config.statistics_path
    if log and files and os.path.realpath(log) == os.path.realpath(files):
        raise MoeExtError(
            f"run_log_path is {log}, where the statistics files go. Give it its own folder."
        )
    return None if source is None and not steps else config
