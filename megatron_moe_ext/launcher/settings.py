"""What the launcher runs, checked before any rank starts."""

import dataclasses
import math
import os
import re
import shutil
import urllib.parse
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic.dataclasses import dataclass

from megatron_moe_ext.config import Config
from megatron_moe_ext.diagnosis.verdict import MAX_K3
from megatron_moe_ext.errors import MoeExtError, MoeExtWarning
from megatron_moe_ext.files import PathLike, local_path, require_writable
from megatron_moe_ext.launcher.checkpoint import Checkpoint
from megatron_moe_ext.launcher.task import Reward, import_reward, read_prompts
from megatron_moe_ext.rollouts.readers.read import read_rollouts
from megatron_moe_ext.rollouts.rollout import Rollout
from megatron_moe_ext.settings import KNOWN_KEYS_ONLY, Count, LocalPath, Size, load_settings

_Positive = Annotated[float, pydantic.Field(gt=0)]
_Seconds = Annotated[_Positive, pydantic.Field(le=10**9)]
Mode = Literal["r3", "r2", "off"]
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
        shared, q_rank = model.get("moe_shared_expert_intermediate_size"), model.get("q_lora_rank")
        kv_rank = model.get("kv_lora_rank", 0) + model.get("qk_pos_emb_head_dim", 0)
        for setting, parts, total, what in [
            ("pp x lcm(tp x cp, ep x etp)", self.min_ranks, ranks, "ranks"),
            ("pp x vpp", stages * self.vpp, layers, "layers"),
            ("vpp", self.vpp, self.first_stage_layers or self.vpp, "layers of the first stage"),
            ("ep", self.ep, model["num_moe_experts"], "experts"),
            ("etp", self.etp, model["moe_ffn_hidden_size"], "expert channels"),
            ("tp", self.tp, model["num_query_groups"], "key-value heads"),
            ("tp", self.tp, checkpoint.gpt["vocab_size"], "vocabulary entries"),
            ("tp", self.tp, model["ffn_hidden_size"] if dense else self.tp, "MLP channels"),
            ("tp", self.tp, shared or self.tp, "shared expert channels"),
            ("tp", self.tp, q_rank or self.tp, "latent query channels"),
            ("tp", self.tp, kv_rank or self.tp, "latent key-value channels"),
        ]:
            if total < parts or total % parts:
                raise MoeExtError(
                    f"Impossible layout: {setting} = {parts} does not divide the {total} {what}. "
                    "Choose a divisor."
                )


@dataclass(frozen=True, kw_only=True, config=KNOWN_KEYS_ONLY)
class Setup:
    """What a `Policy` is made from."""

    model: LocalPath
    parallel: Parallel = dataclasses.field(default_factory=Parallel)
    dtype: Literal["fp32", "bf16"] = "fp32"
    lr: _Positive | None = None
    temperature: Annotated[float, pydantic.Field(ge=0.01, le=100)] = 1.0  # divides the logits
    micro_batch_size: Annotated[Size, pydantic.Field(le=4096)] = 2
    plugin: Config = dataclasses.field(default_factory=Config)
    timeout: _Seconds = 600  # to wait for a rank

    def policy_arguments(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(Setup)}


def as_rollouts(given: Iterable[Rollout]) -> list[Rollout]:
    rollouts = list(given) if isinstance(given, Iterable) else []
    if not rollouts or not all(isinstance(rollout, Rollout) for rollout in rollouts):
        raise MoeExtError(
            f"There are no rollouts in {given!r:.80}. Pass a list of them, or what read_rollouts "
            "gives."
        )
    return rollouts


def check_rollouts(rollouts: Sequence[Rollout], checkpoint: Checkpoint) -> None:
    for rollout in rollouts:
        if rollout.token_ids.max() >= checkpoint.gpt["vocab_size"]:
            raise MoeExtError(
                f"{rollout.name} holds token {rollout.token_ids.max()}, but the vocabulary has "
                f"{checkpoint.gpt['vocab_size']}. Pass the model that generated it."
            )


@dataclass(frozen=True, kw_only=True, config=KNOWN_KEYS_ONLY)
class Job(Setup):
    rollouts: Annotated[
        list[LocalPath],
        pydantic.BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    ] = dataclasses.field(default_factory=list)
    max_k3: _Positive = MAX_K3  # for the verdict on the engine's log-probs

    def check(self, ranks: int) -> None:
        """Find bad input before any rank starts."""
        self.parallel.check(Checkpoint(self.model), ranks)
        self._check_data()

    def _check_data(self) -> None:
        if name := next((x.name for x in self.load_rollouts() if x.logprobs is None), None):
            raise MoeExtError(f"{name} has no logprobs. Ask the engine for them.")

    def load_rollouts(self) -> list[Rollout]:
        checkpoint = Checkpoint(self.model)
        shape = checkpoint.shape
        found = [item for path in self.rollouts for item in read_rollouts(path, model=shape)]
        rollouts = [item for item in found if isinstance(item, Rollout)]
        if aborted := len(found) - len(rollouts):  # they have no generated token to learn from
            note = f"Leaving out {aborted} of {len(found)} requests, which the engine aborted."
            warnings.warn(note, MoeExtWarning, stacklevel=1)
        if all(len(rollout.token_ids) == rollout.prompt_length for rollout in rollouts):
            raise MoeExtError("The rollouts hold no generated token. Pass some that do.")
        check_rollouts(rollouts, checkpoint)
        return rollouts


@dataclass(frozen=True, kw_only=True, config=KNOWN_KEYS_ONLY)
class EngineSettings:
    url: str
    kind: Literal["vllm", "sglang"] = "vllm"
    timeout: _Seconds = 300
    weights_path: LocalPath | None = None

    @pydantic.field_validator("url")
    @classmethod
    def _address(cls, url: str) -> str:
        if not re.fullmatch(r"https?://([\w.-]+|\[[\w:]+\])(:\d{1,5})?(/[\w./-]*)?", url, re.ASCII):
            raise ValueError(f"{url!r:.80} is no address. Write it as http://127.0.0.1:8000.")
        _ = urllib.parse.urlsplit(url).port  # raises past 65535
        return url.rstrip("/").removesuffix("/v1")


@dataclass(frozen=True, kw_only=True, config=KNOWN_KEYS_ONLY)
class Truncation:
    top_p: Annotated[_Positive, pydantic.Field(le=1)] | None = None
    top_k: Annotated[int, pydantic.Field(ge=2)] | None = None  # one kept token has no gradient

    def __post_init__(self) -> None:
        if self.top_p not in (None, 1) and self.top_k is None:
            raise ValueError(
                "engines return the sampling mask of top_p only with a top_k, which bounds its "
                "size. Add one, such as top_k: 1024."
            )


@dataclass(frozen=True, kw_only=True, config=KNOWN_KEYS_ONLY)
class TrainJob(Truncation, Job):
    mode: Mode = "r3"
    steps: Size = 1
    batch_size: Size | None = None
    lr: _Positive = 1e-6
    clip: _Positive = 0.2
    export: LocalPath | None = None
    checkpoint_path: LocalPath | None = None
    checkpoint_interval: Size = 10
    # In place of `rollouts`:
    engine: EngineSettings | None = None
    prompts: LocalPath | None = None
    reward: str | None = None
    prompts_per_step: Annotated[Size, pydantic.Field(le=2**16)] = 8
    samples_per_prompt: Annotated[int, pydantic.Field(ge=2, le=2**10)] = 8
    max_tokens: Size = 256
    seed: Count = 0

    def __post_init__(self) -> None:
        if bool(self.rollouts) in map(bool, (self.engine, self.prompts, self.reward)):
            raise ValueError("give either rollouts, or all of engine, prompts and reward.")
        if self.rollouts and (self.top_k or self.top_p):
            raise ValueError("top_p and top_k are for an engine. Rollouts bring their own masks.")
        super().__post_init__()
        if self.engine and self.batch_size:
            raise ValueError("batch_size is for saved rollouts. Set prompts_per_step instead.")
        if self.engine and self.engine.timeout >= self.timeout:
            raise ValueError(
                f"the ranks would stop waiting before the engine's timeout of "
                f"{self.engine.timeout:g} s is over. Raise timeout, or lower engine.timeout."
            )

    def load_task(self) -> tuple[list[Any], Reward]:
        """The prompts' records and the reward function."""
        assert self.prompts is not None and self.reward is not None
        vocab_size = Checkpoint(self.model).gpt["vocab_size"]
        return read_prompts(self.prompts, vocab_size), import_reward(self.reward)

    def _check_data(self) -> None:
        if self.engine is not None:
            self.load_task()
        elif name := next((x.name for x in self.load_rollouts() if x.reward is None), None):
            raise MoeExtError(f'{name} has no reward. Add a "reward" to every record.')
        if self.checkpoint_path is not None:
            require_writable(self.checkpoint_path)
        if self.export is not None:
            self._check_export(self.export)

    def _check_export(self, folder: Path) -> None:
        """It is written at the end, when a failure would cost the whole run."""
        from megatron_moe_ext.launcher.folders import require_empty

        plugin = self.plugin
        others = [self.checkpoint_path, plugin.run_log_path, plugin.statistics_path]
        others += [plugin.dump_path, plugin.placement.path if plugin.placement else None]
        others.append(self.engine.weights_path if self.engine else None)
        if any(path and path.resolve().is_relative_to(folder.resolve()) for path in others):
            raise MoeExtError(f"export: another output goes to {folder}. Give each its own folder.")
        require_writable(folder)
        require_empty(folder)
        size = sum(tensor.size for tensor in Checkpoint(self.model).tensors.values())
        if (free := shutil.disk_usage(folder).free) < size:
            raise MoeExtError(f"export needs {size:,} bytes, and {folder} has room for {free:,}.")


def read_train_job(path: PathLike) -> TrainJob:
    """Inputs are relative to the config file, and outputs to the working directory."""
    job, folder = load_settings(TrainJob, path), local_path(path).parent
    source, _, function = (job.reward or "").rpartition(":")
    in_file = source.endswith(".py")
    return dataclasses.replace(
        job,
        model=folder / job.model,
        rollouts=[folder / name for name in job.rollouts],
        prompts=None if job.prompts is None else folder / job.prompts,
        reward=f"{folder / local_path(source)}:{function}" if in_file else job.reward,
    )
