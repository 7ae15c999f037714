"""Switching the plugin on and off, and attaching it to models."""

import dataclasses
import logging
import operator
import weakref
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

from megatron.core.models.gpt import GPTModel
from torch import nn

from megatron_moe_ext.config import Config, resolve_config
from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.files import PathLike
from megatron_moe_ext.mcore import fixes
from megatron_moe_ext.mcore.exchange.combine import patch_transports
from megatron_moe_ext.mcore.experts.router import patch_miles_fork, patch_routers
from megatron_moe_ext.mcore.handle import MoeHandle, handle_of, spare_slots, step_unless_open
from megatron_moe_ext.mcore.internals import check_targets
from megatron_moe_ext.mcore.model import ddp_settings, language_models
from megatron_moe_ext.mcore.schedules import patch_schedules
from megatron_moe_ext.overrides import Overrides

_log = logging.getLogger("megatron_moe_ext")
# Each takes an `Overrides`, and says what it patched, or None if this release needs nothing.
_PATCHES = [
    patch_routers,
    patch_miles_fork,
    patch_transports,
    lambda overrides: patch_schedules(overrides, _step_for),
    fixes.fix_token_count,
    fixes.fix_expert_bias,
]
_patches: Overrides | None = None
_config: Config | None = None
_auto_attach = True
# Each model's first chunk. It stays after detach(), so that the model does not attach itself again.
_once_attached: "weakref.WeakSet[GPTModel]" = weakref.WeakSet()


def apply_patches(
    config: Config | Mapping[str, object] | PathLike | None = None, *, auto_attach: bool = True
) -> None:
    """Switch the plugin on for this process. Call it before the model is built.

    `config` is a `Config`, a dict or a file's path, and defaults to `MOE_EXT_CONFIG`. With one, a
    model is attached when it first trains, if its schedule is looked up after this call.
    `auto_attach=False` stops that until `remove_patches`, so that a critic stays stock.
    Calling again changes nothing, except that a new `config` serves the models attached from then.
    """
    global _patches, _config, _auto_attach
    _auto_attach &= auto_attach
    if config is not None or _config is None:
        _config = resolve_config(config)
    if _patches is None:
        check_targets()
        _patches = Overrides()
        for patch in _PATCHES:
            if patched := patch(_patches):
                _log.info("Patched %s.", patched)


def remove_patches() -> None:
    """Detach every model and restore stock Megatron."""
    global _patches, _config, _auto_attach
    for owner in list(_once_attached):
        if (handle := handle_of(owner)) is not None:
            handle.detach()
    if _patches is not None:
        _patches.undo()
    _once_attached.clear()
    _patches, _config, _auto_attach = None, None, True


def attach(
    model: nn.Module | Sequence[nn.Module],
    *,
    spare_experts_per_rank: int | None = None,
    replay: bool = True,
) -> MoeHandle:
    """Return the handle of `model`: a module or a list of VPP chunks, wrapped or not. Collective.

    `spare_experts_per_rank` switches balancing on. It defaults to the config's value, or 0.
    `replay=False` accepts the settings that only replay cannot run with.
    A model that is already attached keeps its handle.
    """
    if _patches is None:
        raise MoeExtError("Call apply_patches() before attach().")
    if not (owners := language_models(model)):
        raise MoeExtError("The model has no decoder with experts. Check num_moe_experts.")
    spares = spare_experts_per_rank
    if spares is not None and (not hasattr(spares, "__index__") or spares < 0):
        raise MoeExtError(f"spare_experts_per_rank is {spares!r}. Pass a whole number from 0.")
    if (handle := handle_of(owners[0])) is None:
        return _attach(model, None if spares is None else operator.index(spares), replay)
    if spares not in (None, spare_slots(handle)):
        raise MoeExtError(
            "The model is already attached with another spare_experts_per_rank. detach() it first."
        )
    return handle


def _attach(model: nn.Module | Sequence[nn.Module], spares: int | None, replay: bool) -> MoeHandle:
    config, owners = _config or Config(), language_models(model)
    if spares is not None:
        config = dataclasses.replace(config, spare_experts_per_rank=spares)
    handle = MoeHandle(owners, ddp_settings(model), config, replay)
    _once_attached.add(owners[0])
    return handle


def _step_for(model: Sequence[nn.Module], forward_only: bool) -> AbstractContextManager[object]:
    """The step to open around a schedule, unless the caller has opened one."""
    if not (_config or _once_attached) or not (owners := language_models(model)):
        return nullcontext()
    new = owners[0] not in _once_attached and not handle_of(owners[0])
    if new and _auto_attach and _config is not None and not forward_only:
        _attach(model, None, replay=False)
    return step_unless_open(handle_of(owners[0]), forward_only)
