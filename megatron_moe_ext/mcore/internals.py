"""Every private torch or Megatron name that the plugin uses, and the check of them at start-up."""

import inspect
import pkgutil
import warnings
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta

import torch
import torch.distributed as dist
from megatron.core import __version__, parallel_state, rerun_state_machine
from megatron.core.distributed import param_and_grad_buffer
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher
from megatron.core.utils import WrappedTensor
from packaging.version import Version
from torch import Tensor, nn
from torch.autograd.graph import Node

from megatron_moe_ext.errors import MoeExtError, MoeExtWarning

SCHEDULES = [
    "forward_backward_no_pipelining",
    "forward_backward_pipelining_without_interleaving",
    "forward_backward_pipelining_with_interleaving",
]
LAYER_ENTRIES = ["forward", "_te_cuda_graph_replay"]  # a layer with CUDA graphs skips `forward`
COUNT_FOR_EXPERT_BIAS = "_apply_expert_bias"
COPY_AND_WAIT = "_maybe_dtoh_and_synchronize"
# The methods of a decoder layer, its MoE layer and their dispatcher that get a combine's result.
AFTER_COMBINE = [
    "token_combine",
    "combine_postprocess",
    "combine",
    "postprocess",
    "forward",
    "_run_mlp",
    "_forward_mlp",
    "_forward_post_mlp",
    "_legacy_forward_post_mlp",
    "_apply_mlp_bda_step",
    "mlp_bda",
]
AROUND_LAYERS = ["forward", "_checkpointed_forward", "_get_layer"]  # of a decoder
_HOOKS = ["_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"]
_DDP_HOOK = "_make_forward_pre_hook"

_SCHEDULE_ARGUMENTS = "forward_step_func model num_microbatches forward_only"
_MOE = "transformer.moe"
_DISPATCHER = f"{_MOE}.token_dispatcher:MoEAlltoAllTokenDispatcher"
_TOPK = f"{_MOE}.moe_utils:topk_routing_with_score_function"
_MILES = "miles.utils.replay_base"
_TESTED = (0, 16), (0, 21)
# Each target, and the arguments that it must take in this order.
_MEGATRON = {
    f"{_MOE}.router_replay:RouterReplay.get_replay_topk": (
        "scores topk num_groups group_topk default_compute_topk"
    ),
    f"{_MOE}.router:TopKRouter.routing": "logits",
    f"{_MOE}.moe_layer:MoELayer.preprocess": "hidden_states probs routing_map",
    f"{_DISPATCHER}.__init__": "num_local_experts local_expert_indices config pg_collection",
    f"{_DISPATCHER}.preprocess": "routing_map",
    f"{_DISPATCHER}.dispatch_preprocess": "hidden_states routing_map probs",
    f"{_DISPATCHER}.dispatch_postprocess": "",
    f"{_DISPATCHER}.combine_preprocess": "hidden_states",
    f"{_DISPATCHER}._maybe_update_cuda_sync_point": "point",
    f"{_DISPATCHER}.{COPY_AND_WAIT}": "point tokens_per_expert",
    f"{_MOE}.token_dispatcher:all_to_all": "group input_ output_split_sizes_ input_split_sizes",
    f"{_MOE}.fused_a2a:get_buffer": "",
    f"distributed:DistributedDataParallel.{_DDP_HOOK}": "",
    "distributed.param_and_grad_buffer:_ParamAndGradBucketGroup.start_grad_sync": "",
    **{f"pipeline_parallel.schedules:{name}": _SCHEDULE_ARGUMENTS for name in SCHEDULES},
}


def check_targets() -> None:
    """Name what an unknown release has changed, before anything is patched."""
    tensor = torch.ones(1, device="cpu")
    for owner, names in [
        (torch._C, ["_current_autograd_node"]),
        (torch.autograd, ["_get_sequence_nr", "_is_checkpoint_valid", "_profiler_enabled"]),
        (Node, ["_sequence_nr"]),
        (tensor, ["_version", "_backward_hooks", "_post_accumulate_grad_hooks"]),
        (parallel_state, ["_DATA_PARALLEL_GROUP_GLOO"]),
        (nn.Module(), _HOOKS),
        (dist.ProcessGroup, ["_get_backend", "_device_types"]),
        (rerun_state_machine, ["_GLOBAL_RERUN_STATE_MACHINE"]),
        (WrappedTensor(tensor), ["_wrapper"]),
    ]:
        if gone := [name for name in names if not hasattr(owner, name)]:
            raise unknown_release(f"{gone[0]} is gone")
    for target, arguments in _MEGATRON.items():
        _check_signature(target, arguments)
    _check_signature(_TOPK, "fused" if miles_replay_manager() else "fused router_replay")
    if not _TESTED[0] <= Version(__version__).release[:2] <= _TESTED[1]:
        warnings.warn(
            f"megatron-moe-ext has been tested with megatron-core 0.16 to 0.21, and this is "
            f"{__version__}. All that it patches is in place. Check moe/agreement.",
            MoeExtWarning,
            stacklevel=3,
        )


def miles_replay_manager() -> object | None:
    """None unless this Megatron is miles' fork, which imports it inside its top-k function."""
    topk = getattr(moe_utils, _TOPK.partition(":")[2], None)
    names = getattr(getattr(inspect.unwrap(topk), "__code__", None), "co_names", ()) if topk else ()
    return pkgutil.resolve_name(f"{_MILES}:routing_replay_manager") if _MILES in names else None


def _check_signature(target: str, arguments: str) -> None:
    name, wanted = target.replace(":", "."), arguments.split()
    try:
        found = inspect.signature(pkgutil.resolve_name(f"megatron.core.{target}")).parameters
    except (ImportError, AttributeError):
        raise unknown_release(f"{name} is gone") from None
    # Another plugin's wrapper may hide the signature behind *args.
    hidden = any(item.kind is item.VAR_POSITIONAL for item in found.values())
    if not hidden and [argument for argument in found if argument in wanted] != wanted:
        change = f"takes ({', '.join(found)}) where ({', '.join(wanted)}) are needed"
        raise unknown_release(f"{name} {change}")


def unknown_release(change: str) -> MoeExtError:
    return MoeExtError(
        f"In megatron-core {__version__} with torch {torch.__version__}, {change}. "
        "Install a release from 0.16 to 0.21, with torch 2.6 to 2.14."
    )


def profiled(name: str) -> AbstractContextManager[object]:
    """A profiler's range. One that nobody records would cost as much as a layer's replay."""
    on = torch.autograd._profiler_enabled()
    return torch.profiler.record_function(f"moe_ext.{name}") if on else nullcontext()


def running_node() -> Node | None:
    """The autograd node that this thread is differentiating. None outside backward."""
    return torch._C._current_autograd_node()


def node_number(node: Node | None = None) -> int:
    """A node's place in the order in which its thread made nodes. By default the next one's."""
    return torch.autograd._get_sequence_nr() if node is None else node._sequence_nr()


def backward_is_whole() -> bool:
    """False inside a backward that asks for some gradients only, as `autograd.grad` does."""
    return bool(torch.autograd._is_checkpoint_valid())


def times_written(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def has_gradient_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def bucket_group_class() -> type:
    """Its `start_grad_sync` begins DDP's reduction of the gradients of its `params`."""
    return param_and_grad_buffer._ParamAndGradBucketGroup


def job_uses_gloo() -> bool:
    """False under Megatron's `--disable-gloo-process-groups`."""
    return dist.is_gloo_available() and parallel_state._DATA_PARALLEL_GROUP_GLOO is not None


def users_hooks(module: nn.Module) -> list[object]:
    """The module's forward and backward hooks, other than DDP's."""
    hooks = (hook for kind in _HOOKS for hook in getattr(module, kind).values())
    return [hook for hook in hooks if not _is_ddps(hook)]


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or nn.modules.module._global_forward_hooks)


def is_megatrons(function: object) -> bool:
    """By where its code is, since a wrapper takes on the name of what it wraps."""
    return getattr(function, "__globals__", {}).get("__name__", "").startswith("megatron.core.")


def await_parameters(module: nn.Module) -> None:
    """With `overlap_param_gather`, DDP finishes gathering a module's weights in its pre-hook."""
    for hook in filter(_is_ddps, module._forward_pre_hooks.values()):
        hook(module)


def _is_ddps(hook: object) -> bool:
    return _DDP_HOOK in getattr(hook, "__qualname__", "")


def timeout_of(group: dist.ProcessGroup) -> timedelta | None:
    """None for a backend that does not tell it."""
    if not group._device_types and dist.group.WORLD:  # a trainer's proxy for a group
        group = dist.group.WORLD
    backend = group._get_backend(group._device_types[0])
    return getattr(getattr(backend, "options", None), "_timeout", None)


def peek(hidden: Tensor | WrappedTensor) -> Tensor:
    """A decoder's input, which Megatron wraps in inference so that it can be read only once."""
    return hidden._wrapper[0] if isinstance(hidden, WrappedTensor) else hidden


def sync_at(dispatcher: MoEAlltoAllTokenDispatcher, point: str) -> None:
    dispatcher._maybe_update_cuda_sync_point(point)


def rerunning_in_place() -> bool:
    machine = rerun_state_machine._GLOBAL_RERUN_STATE_MACHINE  # the getter would make one
    return machine is not None and machine.state.name == "RERUNNING_IN_PLACE"
