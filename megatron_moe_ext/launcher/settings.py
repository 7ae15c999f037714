"""What the launcher runs, checked before any rank starts. docs/configuration.md has each key."""

import dataclasses
import math
import os
from pathlib import Path
from typing import Annotated, ClassVar, Literal

import pydantic
from pydantic.dataclasses import dataclass

from megatron_moe_ext.config import Config
from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.launcher.checkpoint import Checkpoint
from megatron_moe_ext.routes.read import read_rollouts
from megatron_moe_ext.routes.rollout import Rollout
from megatron_moe_ext.routes.verdict import MAX_K3
from megatron_moe_ext.settings import KNOWN_KEYS_ONLY, Size, load_settings

_Positive = Annotated[float, pydantic.Field(gt=0)]
_MAX_OWN_RANKS = 256  # Each is a process on this machine.


@dataclass(frozen=True, kw_only=True, config=KNOWN_KEYS_ONLY)
class Parallel:
    tp: Size = 1  # with SP
    pp: Size = 1
    vpp: Size = 1
    cp: Size = 1
    ep: Size = 1
    etp: Size = 1
    ranks: Size | None = None  # what is left over is data parallel
    first_stage_layers: Size | None = None
    packed: bool = False
    recompute: Literal["none", "selective", "full"] = "none"

    @property
    def min_ranks(self) -> int:
        return self.pp * math.lcm(self.tp * self.cp, self.ep * self.etp)

    def check(self, checkpoint: Checkpoint, ranks: int) -> None:
        if ranks > _MAX_OWN_RANKS and "LOCAL_RANK" not in os.environ:
            raise MoeExtError(
                f"This layout has {ranks} ranks, and the limit on one machine is {_MAX_OWN_RANKS}. "
                "Lower ranks or the parallel sizes, or start the command under torchrun."
            )
        model = checkpoint.transformer
        layers, stages = model["num_layers"], self.pp
        if self.pp == 1 and (self.vpp > 1 or self.first_stage_layers):
            raise MoeExtError(
                "Impossible layout: vpp and first_stage_layers need pp above 1. Raise pp, or leave "
                "them out."
            )
        if self.first_stage_layers:
            layers, stages = layers - self.first_stage_layers, stages - 1
        dense = 0 in model["moe_layer_freq"]
        for setting, parts, total, what in [
            ("pp x lcm(tp x cp, ep x etp)", self.min_ranks, ranks, "ranks"),
            ("pp x vpp", stages * self.vpp, layers, "layers"),
            ("vpp", self.vpp, self.first_stage_layers or self.vpp, "layers of the first stage"),
            ("ep", self.ep, model["num_moe_experts"], "experts"),
            ("etp", self.etp, model["moe_ffn_hidden_size"], "expert channels"),
            ("tp", self.tp, model["num_query_groups"], "key-value heads"),
            ("tp", self.tp, checkpoint.gpt["vocab_size"], "vocabulary entries"),
            ("tp", self.tp, model["ffn_hidden_size"] if dense else self.tp, "MLP channels"),
        ]:
            if total < parts or total % parts:
                raise MoeExtError(
                    f"Impossible layout: {setting} = {parts} does not divide the {total} {what}. "
                    "Choose a divisor."
                )


@dataclass(frozen=True, kw_only=True, config=KNOWN_KEYS_ONLY)
class Job:
    model: Path
    rollouts: Annotated[
        list[Path],
        pydantic.BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
        pydantic.Field(min_length=1),
    ]
    parallel: Parallel = dataclasses.field(default_factory=Parallel)
    dtype: Literal["fp32", "bf16"] = "fp32"
    temperature: Annotated[float, pydantic.Field(ge=0.01, le=100)] = 1.0  # divides the logits
    max_k3: _Positive = MAX_K3  # for replay's verdict
    micro_batch_size: Annotated[Size, pydantic.Field(le=4096)] = 2
    plugin: Config = dataclasses.field(default_factory=Config)
    timeout: Annotated[_Positive, pydantic.Field(le=10**9)] = 600  # seconds to wait for a rank

    def load_rollouts(self, checkpoint: Checkpoint) -> list[Rollout]:
        shape = checkpoint.shape
        rollouts = [item for path in self.rollouts for item in read_rollouts(path, model=shape)]
        for rollout in rollouts:
            if rollout.token_ids.max() >= checkpoint.gpt["vocab_size"]:
                raise MoeExtError(
                    f"{rollout.name} holds token {rollout.token_ids.max()}, but the vocabulary has "
                    f"{checkpoint.gpt['vocab_size']}. Pass the model that generated it."
                )
            self._check_rollout(rollout)
        if all(len(rollout.token_ids) == rollout.prompt_length for rollout in rollouts):
            raise MoeExtError("The rollouts hold no generated token. Pass some that do.")
        return rollouts

    def _check_rollout(self, rollout: Rollout) -> None:
        if rollout.logprobs is None:
            raise MoeExtError(f"{rollout.name} has no logprobs. Ask the engine for them.")


@dataclass(frozen=True, kw_only=True, config=KNOWN_KEYS_ONLY)
class TrainJob(Job):
    mode: Literal["r3", "r2", "off"] = "r3"
    steps: Size = 1
    batch_size: Size | None = None
    lr: _Positive = 1e-6
    clip: _Positive = 0.2
    save: Path | None = None
    max_k3: ClassVar[float] = MAX_K3  # type: ignore[misc]  # not a key of training

    @pydantic.field_validator("mode", mode="before")
    @classmethod
    def _off(cls, mode: object) -> object:
        return "off" if str(mode).lower() in ("false", "no", "off") else mode

    def _check_rollout(self, rollout: Rollout) -> None:
        if rollout.reward is None:
            raise MoeExtError(f'{rollout.name} has no reward. Add a "reward" to every record.')


def read_train_job(path: Path) -> TrainJob:
    """Inputs are relative to the config file, and outputs to the working directory."""
    job = load_settings(TrainJob, path)
    rollouts = [path.parent / name.expanduser() for name in job.rollouts]
    return dataclasses.replace(job, model=path.parent / job.model.expanduser(), rollouts=rollouts)
