"""The parts of Megatron that the plugin relies on, checked before anything is patched."""

import inspect
import pkgutil

from megatron.core import __version__

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.mcore.patch_schedules import SCHEDULES

_MOE = "transformer.moe"
_DISPATCHER = f"{_MOE}.token_dispatcher:MoEAlltoAllTokenDispatcher"
# Each target, and the arguments that it must take in this order.
_TARGETS = {
    f"{_MOE}.router_replay:RouterReplay.get_replay_topk": (
        "scores topk num_groups group_topk default_compute_topk"
    ),
    f"{_MOE}.moe_utils:topk_routing_with_score_function": "fused router_replay",
    f"{_MOE}.router:TopKRouter.forward": "input",
    f"{_MOE}.moe_layer:MoELayer.preprocess": "hidden_states probs routing_map",
    f"{_MOE}.moe_layer:MoELayer.postprocess": "",
    f"{_DISPATCHER}.__init__": "num_local_experts local_expert_indices config pg_collection",
    f"{_DISPATCHER}.preprocess": "routing_map",
    f"{_DISPATCHER}._maybe_update_cuda_sync_point": "",
    "distributed:DistributedDataParallel._make_forward_pre_hook": "",
    **{f"pipeline_parallel.schedules:{name}": "model forward_only" for name in SCHEDULES},
}


def check_targets() -> None:
    for target, arguments in _TARGETS.items():
        try:
            found = inspect.signature(pkgutil.resolve_name(f"megatron.core.{target}")).parameters
        except (ImportError, AttributeError):
            change = "is gone"
        else:
            wanted = arguments.split()
            # Another plugin's wrapper may hide the signature behind *args.
            hidden = any(item.kind is item.VAR_POSITIONAL for item in found.values())
            if hidden or [name for name in found if name in wanted] == wanted:
                continue
            change = f"takes ({', '.join(found)}) where ({', '.join(wanted)}) are needed"
        raise MoeExtError(
            f"In megatron-core {__version__}, {target.replace(':', '.')} {change}. "
            "Install a release from 0.16 to 0.21."
        )
