"""Real Megatron-Core on a machine with no GPU: its model, schedules, DDP and optimizer on gloo."""

import functools
import os

import torch

from megatron_moe_ext.cpu import collectives, cuda, imports
from megatron_moe_ext.errors import MoeExtError, explaining_imports

__all__ = ["enable"]


@functools.cache
@explaining_imports()
def enable() -> None:
    """Send Megatron's CUDA calls to the CPU for the rest of this process.

    Call it before importing Megatron, then start `torch.distributed` with the gloo backend.
    Megatron's own model, schedules, DDP and optimizer then run, with its local layers. It raises if
    a GPU is visible.
    """
    if torch.cuda.is_available():
        raise MoeExtError(
            "The no-GPU backend cannot run beside a visible GPU. Set CUDA_VISIBLE_DEVICES= (empty)."
        )
    # Megatron compiles small fusions on first use, which costs a minute and needs a compiler.
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
    imports.import_megatron()
    cuda.redirect()
    collectives.complete_gloo()

    from megatron_moe_ext.cpu import layers

    layers.complete_local_layers()
