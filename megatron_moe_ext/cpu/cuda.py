"""What Megatron asks of CUDA, answered by the CPU."""

import contextlib
import logging
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.jit._builtins import _register_builtin

from megatron_moe_ext.overrides import Overrides

_CPU = torch.device("cpu")
_FACTORIES = ["arange", "as_tensor", "eye", "rand", "randint", "randn", "tensor"] + [
    name + like for name in ("empty", "full", "ones", "zeros") for like in ("", "_like")
]


class _Immediate:
    """A stream or an event. CPU work is finished when its call returns."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _nothing(self, *args: Any, **kwargs: Any) -> None:
        pass

    record = synchronize = wait = wait_event = wait_stream = _nothing

    def record_event(self, event: Any = None) -> "_Immediate":
        return self


def _here(device: Any) -> Any:
    cuda = isinstance(device, str | torch.device) and str(device).startswith("cuda")
    return _CPU if cuda else device


def _make_here(factory: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    kwargs.pop("pin_memory", None)
    if "device" in kwargs:
        kwargs["device"] = _here(kwargs["device"])
    return factory(*args, **kwargs)


def _move_here(to: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return _make_here(to, tensor, *map(_here, args), **kwargs)


def _type_name(type_: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Megatron's optimizers accept only the names `torch.cuda.*Tensor`."""
    result = type_(tensor, *args, **kwargs)
    caller = sys._getframe(2).f_globals.get("__name__", "")
    if isinstance(result, str) and caller.startswith("megatron."):
        return result.replace("torch.", "torch.cuda.")
    return result


def _set_rng_state(state: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    torch.set_rng_state(state)


class _TorchWithoutCuda(types.ModuleType):
    """`torch`, for a module that builds `torch.device("cuda", index)` itself."""

    def __getattr__(self, name: str) -> Any:
        return (lambda *args: _CPU) if name == "device" else getattr(torch, name)


def redirect() -> None:
    from megatron.core.models.common.embeddings import rotary_pos_embedding
    from megatron.core.tensor_parallel import random

    stream = _Immediate()
    answers: dict[str, Any] = {
        "current_device": lambda: _CPU,
        "set_device": stream._nothing,
        "synchronize": stream._nothing,
        "Stream": _Immediate,
        "Event": _Immediate,
        "current_stream": lambda device=None: stream,
        "default_stream": lambda device=None: stream,
        "stream": contextlib.nullcontext,
        "is_current_stream_capturing": lambda: False,
        # The CPU generator plays the GPU's, so Megatron's tracker drives dropout and init.
        "manual_seed": torch.default_generator.manual_seed,
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": _set_rng_state,
    }
    vars(torch.cuda).update(answers)
    vars(torch.cuda.random).update(get_rng_state=answers["get_rng_state"])
    vars(torch.cuda.nvtx).update(range_push=stream._nothing, range_pop=stream._nothing)
    random._set_cuda_rng_state = _set_rng_state
    logging.getLogger(random.__name__).addFilter(lambda log: "CPU RNG state" not in str(log.msg))
    rotary_pos_embedding.torch = _TorchWithoutCuda("torch")

    # `with torch.device(...)` caches the factories that it acts on, and must get torch's own.
    with torch.device("meta"):
        torch.empty(0)
    overrides = Overrides()
    for name in _FACTORIES:
        overrides.wrap(torch, name, _make_here)
        _register_builtin(getattr(torch, name), f"aten::{name}")  # for torch.jit.script
    overrides.wrap(torch.Tensor, "to", _move_here)
    overrides.wrap(torch.Tensor, "type", _type_name)
    for name in ("cuda", "pin_memory", "record_stream"):
        overrides.wrap(torch.Tensor, name, lambda _, tensor, *args, **kwargs: tensor)
