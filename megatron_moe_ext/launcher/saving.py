"""Checkpoints to resume from: each rank's weights and Adam state, in the layout of the run."""

import dataclasses
import json
import re
import shutil
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from megatron_moe_ext.errors import MoeExtError, MoeExtWarning
from megatron_moe_ext.files import read_document
from megatron_moe_ext.launcher.folders import SCRATCH, whole_folder
from megatron_moe_ext.launcher.settings import Setup
from megatron_moe_ext.launcher.tensors import fingerprint
from megatron_moe_ext.launcher.world import failing_together, on_first_rank

if TYPE_CHECKING:
    from megatron_moe_ext import MoeHandle

FORMAT_VERSION = 2
_INDEX = "checkpoint.json"
_ADJUSTABLE = ("lr", "reward_code")  # A run that stopped may need a change of these to go on.
_START_ANEW = "To start a new run, choose another folder."


@dataclasses.dataclass
class State:
    model: list[Any]
    optimizer: Any
    moe: "MoeHandle"
    setup: Setup
    experiment: dict[str, Any]

    def layout(self) -> dict[str, Any]:
        """What decides which values a rank holds."""
        sizes = dataclasses.asdict(self.setup.parallel) | {"ranks": dist.get_world_size()}
        del sizes["packed"], sizes["recompute"]
        return sizes | {"dtype": self.setup.dtype}

    def weights(self) -> dict[str, torch.Tensor]:
        return {
            f"{number}.{name}": parameter.data
            for number, chunk in enumerate(self.model)
            for name, parameter in chunk.named_parameters()
        }

    def adams(self) -> list[Any]:
        """Megatron wraps one for the dense weights and one for the experts."""
        return [part.optimizer for part in self.optimizer.chained_optimizers]

    def main_weights(self) -> list[torch.Tensor]:
        """This rank's fp32 shards, which Adam updates."""
        groups = [group for adam in self.adams() for group in adam.param_groups]
        return [shard.data for group in groups for shard in group["params"]]


def _checkpoints(folder: Path) -> list[tuple[int, Path]]:
    """With their numbers of finished steps, oldest first."""
    if (folder / _INDEX).exists():
        raise MoeExtError(f"{folder} is one checkpoint. Pass the folder that holds it.")
    if folder.is_file():
        raise MoeExtError(f"{folder} is a file. Pass a folder for checkpoints.")
    matches = [(re.fullmatch(r"step-([0-9]+)", path.name), path) for path in folder.glob("step-*")]
    return sorted((int(m[1]), path) for m, path in matches if m and (path / _INDEX).exists())


def save(folder: Path, state: State) -> None:
    step, manager = state.moe.step_number, state.moe.placement_manager
    earlier = on_first_rank(lambda: _checkpoints(folder))
    if earlier and earlier[-1][0] >= step:
        raise MoeExtError(
            f"{earlier[-1][1]} is not older than this run's {step} steps, and is never "
            f"overwritten. Save once for each step, or resume from it. {_START_ANEW}"
        )
    content = {"weights": state.weights(), "main_weights": state.main_weights()}
    content["adams"] = [adam.state_dict() for adam in state.adams()]
    with whole_folder(folder / f"step-{step}") as scratch:
        with open(scratch / f"rank{dist.get_rank()}.pt", "wb") as file:
            torch.save(content, file)
        if dist.get_rank() == 0:
            index = {
                "version": FORMAT_VERSION,
                "step": step,
                "layout": state.layout(),
                "origin": fingerprint(state.setup.model),
                "experiment": state.experiment,
                "unplanned_counts": None if manager is None else manager.counts().tolist(),
            }
            (scratch / _INDEX).write_text(json.dumps(index, default=str))
    if dist.get_rank() == 0:
        for path in [*(path for _, path in earlier), *folder.glob(f"step-*{SCRATCH}")]:
            shutil.rmtree(path, ignore_errors=True)


def load(folder: Path, state: State, until: float) -> None:
    if not (found := on_first_rank(lambda: _checkpoints(folder))):
        return
    step, path = found[-1]
    if step > until:
        raise MoeExtError(f"{path} is past the end of this run. Raise steps. {_START_ANEW}")
    with failing_together():
        index = read_document(path / _INDEX)
        try:
            _require_same_run(path, index, state, finished=step == until)
            _restore(path, index, state)
        except (KeyError, TypeError, AttributeError) as error:
            raise MoeExtError(f"{path} is damaged ({error!r}). {_START_ANEW}") from None
    state.moe.step_number = step


def _require_same_run(path: Path, index: dict[str, Any], state: State, finished: bool) -> None:
    if (version := index["version"]) not in range(1, FORMAT_VERSION + 1):
        raise MoeExtError(
            f"{path} has format version {version!r}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade megatron-moe-ext."
        )
    if changes := _changes(index["layout"], state.layout()):
        raise MoeExtError(
            f"{path} was saved with {changes}. Resume with the same. To change it, export the "
            "weights and start from those."
        )
    origin = fingerprint(state.setup.model, every_tensor=version > 1)
    if index.get("origin", origin) != origin:
        raise MoeExtError(f"{path} holds another model. Resume with that model. {_START_ANEW}")
    now = json.loads(json.dumps(state.experiment, default=str))
    fixed = {key: value for key, value in now.items() if finished or key not in _ADJUSTABLE}
    if version == 1:
        text = f"{path} has format version 1, which cannot show that it is of this experiment."
        warnings.warn(text, MoeExtWarning, stacklevel=2)
    elif changes := _changes(index["experiment"], fixed):
        raise MoeExtError(
            f"{path} is of another experiment. It was saved with {changes}. Resume with the same "
            f"settings and data. {_START_ANEW}"
        )


def _changes(saved: dict[str, Any], now: dict[str, Any]) -> str:
    keys = [key for key in now if saved.get(key) != now[key]]
    return "; ".join(f"{key}={saved.get(key)}, and this run has {now[key]}" for key in keys)


def _restore(path: Path, index: dict[str, Any], state: State) -> None:
    saved, weights = read_document(path / f"rank{dist.get_rank()}.pt"), state.weights()
    if _shapes(saved["weights"]) != _shapes(weights):
        raise MoeExtError(f"{path} holds another model. Resume with that model. {_START_ANEW}")
    for name, weight in weights.items():
        weight.copy_(saved["weights"][name])
    # The shards have no names. Cutting them anew from the weights proves that they line up.
    state.optimizer.reload_model_params()
    shards, dtype = state.main_weights(), next(iter(weights.values())).dtype
    if len(shards) != len(saved["main_weights"]) or not all(
        torch.equal(shard.to("cpu", dtype), theirs.to(dtype))
        for shard, theirs in zip(shards, saved["main_weights"], strict=True)
    ):
        raise MoeExtError(
            f"{path}: the optimizer's state does not fit the weights. Resume with the release of "
            f"megatron-core that saved it. {_START_ANEW} Either way, load the model again."
        )
    for shard, theirs in zip(shards, saved["main_weights"], strict=True):
        shard.copy_(theirs)
    for adam, theirs in zip(state.adams(), saved["adams"], strict=True):
        # This run's settings hold. A fused Adam keeps its step count among them.
        groups = adam.state_dict()["param_groups"]
        for group, old in zip(groups, theirs["param_groups"], strict=False):
            group.update({"step": old["step"]} if "step" in old else {})
        adam.load_state_dict({"state": theirs["state"], "param_groups": groups})
    manager, counts = state.moe.placement_manager, index["unplanned_counts"]
    if manager is not None and counts and any(map(any, counts)):
        manager.update(counts)


def _shapes(weights: dict[str, torch.Tensor]) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in weights.items()}
