"""slime. `--custom-megatron-init-path megatron_moe_ext.integrations.slime.init` loads it."""

import os
from typing import Any

from megatron_moe_ext.integrations.slime_family import cover, mode_of
from megatron_moe_ext.integrations.trainer import Call, seldom

__all__ = ["init"]

_SLIME = cover("slime", "backends.megatron_utils.loss", "backends.megatron_utils.cp_utils")
_ACTOR = "slime.backends.megatron_utils.actor"


def init(args: object) -> None:
    """For slime's `--custom-megatron-init-path`. Importing this module has done the work."""


@_SLIME.around(f"{_ACTOR}:initialize_model_and_optimizer")
def _start(stock: Call, args: Any) -> Any:
    aligned = args.deterministic_mode and args.moe_enable_deepep
    if mode_of(args) and aligned and args.megatron_deepgemm_moe_forward_layers:
        reason = "with DeepEP and --deterministic-mode it has a top-k of its own"
        raise _SLIME.refuse("--megatron-deepgemm-moe-forward-layers", reason)
    os.environ["ENABLE_ROUTING_REPLAY"] = "0"
    return stock()


@_SLIME.around(f"{_ACTOR}:MegatronTrainRayActor.fill_routing_replay", seldom)
def _keep_routes(stock: Call) -> None:
    """slime would move the routes out of the batch, into queues of its own."""
