"""A job file, as far as it can be read without Megatron."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Annotated, Any

import pydantic
from pydantic.dataclasses import dataclass

from megatron_moe_ext.config import Config
from megatron_moe_ext.settings import KNOWN_KEYS_ONLY, Count, Size

# In the order in which they give way if there are too few ranks.
SIZES = {
    "etp": "expert_tensor_parallel_size",
    "cp": "context_parallel_size",
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "ep": "expert_model_parallel_size",
}
VPP = "virtual_pipeline_model_parallel_size"
GRACE = 20  # seconds for the first rank to report a hang, before anything else ends it
_MOST_RANKS = 2**16


def ranks_needed(settings: Mapping[str, Any]) -> int:
    etp, cp, tp, pp, ep = (settings.get(key) or 1 for key in SIZES.values())
    return pp * math.lcm(tp * cp, ep * etp)


@dataclass(frozen=True, kw_only=True, config=KNOWN_KEYS_ONLY)
class Job:
    megatron: dict[str, Any] = dataclasses.field(default_factory=dict)
    plugin: Config = dataclasses.field(default_factory=Config)
    tokens: Size = 4096  # in a micro-batch
    micro_batches: Size = 2  # for each pipeline stage
    packed: bool = True
    lora_rank: Count = 0
    timed_steps: Count = 4
    timeout: Annotated[float, pydantic.Field(gt=0, le=10**6)] = 180  # seconds, for one check
    left_out: tuple[str, ...] = ()  # what the job that wrote this file could not put into it

    def __post_init__(self) -> None:
        for key in (*SIZES.values(), VPP):
            size = self.megatron.get(key)
            if size is not None and not (type(size) is int and 0 < size <= _MOST_RANKS):
                raise ValueError(
                    f"megatron.{key} is {size!r:.40}. Give a whole number from 1 to {_MOST_RANKS}."
                )
