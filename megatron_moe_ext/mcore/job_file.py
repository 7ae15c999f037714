"""Writing a real job's settings for `moe-ext verify`, which scales them down itself."""

import dataclasses
import enum
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from ruamel.yaml import YAML

from megatron_moe_ext.config import BALANCING_KEYS, Config
from megatron_moe_ext.files import write_file
from megatron_moe_ext.mcore.model import Chunk, Topology


def _plain(value: object) -> object:
    """A value for YAML. Raises TypeError if there is none."""
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, enum.Enum):
        return value.value if isinstance(value, str) else value.name
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return kind(value)
    if value is not None:
        raise TypeError(value)
    return None


def _megatron(config: TransformerConfig, ddp: Mapping[str, object]) -> tuple[dict, list[str]]:
    """The settings that are not Megatron's defaults, and the names of those that are no text."""
    kind = MLATransformerConfig if config.multi_latent_attention else TransformerConfig
    values = [(field, getattr(config, field.name, None)) for field in dataclasses.fields(kind)]
    values += [
        (field, ddp.get(field.name, field.default))
        for field in dataclasses.fields(DistributedDataParallelConfig)
    ]
    settings, lost = {}, []
    for field, value in values:
        # Without its EP size, verify would take all the ranks for that.
        if value == field.default and field.name != "expert_model_parallel_size":
            continue
        if field.name == "activation_func":
            value = getattr(value, "__name__", value)
        elif callable(value) or field.name.endswith("_func"):
            continue  # a trainer's callbacks and initialisers, for which verify has its own
        try:
            settings[field.name] = _plain(value)
        except TypeError:
            lost.append(field.name)
    return settings, lost


def write_job_file(
    path: Path,
    chunks: Sequence[Chunk],
    ddp: Mapping[str, object],
    config: Config,
    topology: Topology,
) -> None:
    """Collective, since the first rank's stage may have no experts."""
    ranks = [
        min(parameter.shape[-2:])
        for chunk in chunks
        for layer in chunk.layers
        for name, parameter in layer.module.experts.named_parameters()
        if re.search("lora|adapter", name) and parameter.ndim > 1
    ]
    lora_rank = max(topology.everyones(max(ranks, default=0)))
    with topology.failing_together():
        if not topology.is_first_rank:
            return
        settings, lost = _megatron(chunks[0].decoder.config, ddp)
        plugin = {
            key: value for key in BALANCING_KEYS if (value := getattr(config, key)) is not None
        }
        job = {"megatron": settings, "plugin": plugin, "lora_rank": lora_rank}
        job["left_out"] = lost if ddp else [*lost, "DDP's settings"]
        YAML().dump(job, text := io.BytesIO())
        write_file(path, text.getvalue())
