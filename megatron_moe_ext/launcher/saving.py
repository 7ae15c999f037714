"""Checkpoints to resume from: each rank's weights and Adam state, in the layout of the run.

docs/launcher.md has the format.
"""

import dataclasses
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.files import read_document, write_document
from megatron_moe_ext.launcher.settings import Setup
from megatron_moe_ext.launcher.world import failing_together, on_first_rank

if TYPE_CHECKING:
    from megatron_moe_ext import MoeHandle

FORMAT_VERSION = 1
_INDEX, _SCRATCH = "checkpoint.json", ".checkpoint.tmp"
_START_ANEW = "To start a new run, choose another folder."


@dataclasses.dataclass
class State:
    model: list[Any]
    optimizer: Any
    moe: "MoeHandle"
    setup: Setup

    def layout(self) -> dict[str, Any]:
        """What decides which values a rank holds."""
        sizes = dataclasses.asdict(self.setup.parallel) | {"ranks": dist.get_world_size()}
        del sizes["packed"], sizes["recompute"]
        return sizes | {"dtype": self.setup.dtype}

    def origin(self) -> str:
        """A digest of the model that the run started from: its config, and the end of each file."""
        config = json.dumps(read_document(self.setup.model / "config.json"), sort_keys=True)
        digest = hashlib.sha256(config.encode())
        for path in sorted(self.setup.model.glob("*.safetensors")):
            with open(path, "rb") as file:
                file.seek(max(path.stat().st_size - 2**16, 0))
                digest.update(file.read())
        return digest.hexdigest()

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


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:  # torch wraps the OSError of a full disk
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise MoeExtError(
            f"Cannot write a checkpoint to {folder} ({getattr(cause, 'strerror', None) or cause}). "
            "Any earlier one is intact. Free some space, and run again to resume from it."
        ) from None


def save(folder: Path, state: State) -> None:
    step, scratch, manager = state.moe.step_number, folder / _SCRATCH, state.moe.placement_manager

    def prepare() -> None:
        if (earlier := _checkpoints(folder)) and earlier[-1][0] >= step:
            raise MoeExtError(
                f"{earlier[-1][1]} is not older than this run's {step} steps, and is never "
                f"overwritten. Save once for each step, or resume from it. {_START_ANEW}"
            )
        shutil.rmtree(scratch, ignore_errors=True)  # left by a killed run
        with _writing(folder):
            scratch.mkdir(parents=True)

    def publish() -> None:
        index = {"version": FORMAT_VERSION, "step": step, "layout": state.layout()}
        index["origin"] = state.origin()
        index["unplanned_counts"] = None if manager is None else manager.counts()
        write_document(scratch / _INDEX, index)
        earlier = _checkpoints(folder)
        with _writing(folder):
            _sync(scratch)
            scratch.rename(folder / f"step-{step}")
            _sync(folder)
        for _, path in earlier:
            shutil.rmtree(path, ignore_errors=True)

    on_first_rank(prepare)
    content = {"weights": state.weights(), "main_weights": state.main_weights()}
    content["adams"] = [adam.state_dict() for adam in state.adams()]
    try:
        path = scratch / f"rank{dist.get_rank()}.pt"
        with failing_together(), _writing(folder), open(path, "wb") as file:
            torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        on_first_rank(publish)
    finally:
        if dist.get_rank() == 0:
            shutil.rmtree(scratch, ignore_errors=True)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def load(folder: Path, state: State) -> None:
    if not (found := on_first_rank(lambda: _checkpoints(folder))):
        return
    step, path = found[-1]
    with failing_together():
        index = read_document(path / _INDEX)
        if index.get("version") != FORMAT_VERSION:
            raise MoeExtError(
                f"{path} has format version {index.get('version')!r}, and this release reads "
                f"{FORMAT_VERSION}. Upgrade megatron-moe-ext."
            )
        try:
            _restore(path, index, state)
        except (KeyError, TypeError) as error:
            raise MoeExtError(f"{path} is damaged ({error!r}). {_START_ANEW}") from None
    state.moe.step_number = step


def _restore(path: Path, index: dict[str, Any], state: State) -> None:
    for key, value in state.layout().items():
        if index["layout"][key] != value:
            raise MoeExtError(
                f"{path} was saved with {key}={index['layout'][key]}, and this run has {value}. "
                "Resume with the same. To change it, export the weights and start from those."
            )
    saved, weights = read_document(path / f"rank{dist.get_rank()}.pt"), state.weights()
    origin = state.origin()
    if _shapes(saved["weights"]) != _shapes(weights) or index.get("origin", origin) != origin:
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
