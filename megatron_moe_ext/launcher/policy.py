"""A Hugging Face checkpoint in a parallel layout: score, train, save.

Modules that need Megatron are imported inside the methods, after `join` has chosen the backend.
"""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike

import megatron_moe_ext as ext
from megatron_moe_ext.checks import number_array, positive_number
from megatron_moe_ext.diagnosis.verdict import MAX_K3
from megatron_moe_ext.errors import MoeExtError, MoeExtWarning
from megatron_moe_ext.files import PathLike, local_path
from megatron_moe_ext.launcher import saving, verdict, world
from megatron_moe_ext.launcher.checkpoint import Checkpoint
from megatron_moe_ext.launcher.grpo import clipped_loss
from megatron_moe_ext.launcher.settings import Mode, Parallel, Setup, as_rollouts, check_rollouts
from megatron_moe_ext.settings import load_settings


@dataclass(frozen=True, eq=False, repr=False)
class Scores:
    """What `Policy.score` found. It is the same on every rank.

    Attributes:
        rollouts: What was scored.
        mode: How it was routed.
        logprobs: One for each generated token of all rollouts, in order.
        own_routes: The router's own top-k for each rollout, in `r2` or with `observe`, else None.
        report: The pass's `StepReport`.
    """

    rollouts: list[ext.Rollout]
    mode: Mode
    logprobs: np.ndarray
    own_routes: list[ext.Routes] | None
    report: "ext.StepReport"
    _whole: bool = True  # whether it has one log-prob for every generated token


class Policy:
    """A Hugging Face checkpoint, loaded into a parallel layout.

    It starts `torch.distributed` unless you have, and calls `cpu.enable()` where there is no GPU.

    Args:
        model: The checkpoint's folder.
        parallel: The keys of that section of `moe-ext train`, such as `{"ep": 2}`.
        dtype: `fp32` or `bf16`.
        lr: Adam's learning rate. Without it there is no optimizer, and the policy only scores.
        temperature: Divides the logits. An engine samples at it.
        micro_batch_size: The rollouts in one forward.
        plugin: The plugin's `Config`, or its keys.
        timeout: The seconds that a rank waits for the others.

    Attributes:
        model: This rank's Megatron chunks.
        optimizer: Megatron's distributed Adam, or None.
        shape: The model's `ModelShape`.
    """

    def __init__(
        self,
        model: PathLike,
        *,
        parallel: Mapping[str, object] | Parallel | None = None,
        dtype: str = "fp32",
        lr: float | None = None,
        temperature: float = 1.0,
        micro_batch_size: int = 2,
        plugin: Mapping[str, object] | ext.Config | None = None,
        timeout: float = 600,
    ) -> None:
        given: dict[str, object] = dict(model=model, parallel=parallel or {}, dtype=dtype, lr=lr)
        given |= dict(temperature=temperature, micro_batch_size=micro_batch_size)
        given |= dict(plugin=plugin or {}, timeout=timeout)
        self._setup = setup = load_settings(Setup, given)
        world.join(setup.timeout)
        from megatron.core import parallel_state

        from megatron_moe_ext.launcher.model import build_model, build_optimizer

        if parallel_state.model_parallel_is_initialized():
            raise MoeExtError("This process has a model already. Call close() on its policy first.")
        self._closed = False
        self._checkpoint = Checkpoint(setup.model)
        setup.parallel.check(self._checkpoint, dist.get_world_size())
        ext.apply_patches(None if plugin is None else setup.plugin)
        self.shape: ext.ModelShape = self._checkpoint.shape
        self.model: list[Any] = build_model(setup, self._checkpoint)
        self.optimizer: Any = None
        if setup.lr is not None:
            self.model, self.optimizer = build_optimizer(self.model, setup.lr)

    @property
    def moe(self) -> "ext.MoeHandle":
        """The plugin's handle. The model is attached on first use."""
        if self._closed:
            raise MoeExtError("This policy is closed. Make a new one.")
        return ext.attach(self.model)

    @property
    def temperature(self) -> float:
        """What the logits are divided by."""
        return self._setup.temperature

    def score(
        self,
        rollouts: Sequence[ext.Rollout],
        mode: Mode = "r3",
        *,
        observe: bool = False,
        temperatures: Sequence[float] | None = None,
        mask: ArrayLike | None = None,
        progress: Callable[..., None] | None = None,
    ) -> Scores:
        """The log-prob of each generated token under the present weights.

        `check` and `train` refuse a result that was made with `temperatures` or `mask`.

        Args:
            mode: `r3` replays the rollouts' routes. `r2` and `off` take the router's own top-k,
                which `r2` records for `train`.
            observe: Keep the router's own top-k in any mode.
            temperatures: Give a column for each of these, in place of the policy's temperature.
            mask: A bool for each generated token. Those that are not set are skipped, and get 0.
            progress: Is called with `done` and `total` before each micro-batch.
        """
        from megatron_moe_ext.launcher import passes
        from megatron_moe_ext.launcher.batches import Dataset

        if mode not in ("r3", "r2", "off"):
            raise MoeExtError(f"mode is {mode!r}. Pass 'r3', 'r2' or 'off'.")
        if temperatures is not None:
            temperatures = [positive_number("temperature", t) for t in np.ravel(temperatures)]
        rollouts, moe, observe = as_rollouts(rollouts), self.moe, observe or mode == "r2"
        check_rollouts(rollouts, self._checkpoint)
        data = Dataset(rollouts, self._setup)
        batches = data.micro_batches()
        if mask is not None:
            wanted = _one_each("mask", mask, len(data.owners), "generated token")
            for batch in batches:
                batch.target[wanted[batch.target] == 0] = -1

        samples = [batch.samples for batch in batches]
        with moe.step(samples, replay=mode == "r3", record=observe) as report:
            wanted_at = temperatures or self.temperature
            logprobs = passes.score(self.model, data, batches, wanted_at, progress)
        routes = passes.by_rollout(moe, batches, report.recorded) if observe else None
        whole = mask is None and not temperatures
        return Scores(rollouts, mode, logprobs.cpu().numpy(), routes, report, whole)

    def check(
        self, scores: Scores | Sequence[Scores], *, max_k3: float = MAX_K3
    ) -> dict[str, float]:
        """The `mismatch_metrics` of one or more `Scores` against the engine's log-probs.

        Call it before `train`. It raises if `diagnose_logprobs` finds another temperature, a shift
        or values that are no log-probs. Any other mismatch past `max_k3` may come from older or
        quantized weights, and is a warning unless the `plugin` is `strict`.
        """
        parts = scores if isinstance(scores, Sequence) else [scores]
        for part in parts:
            _require_whole(part, "check")
        scored = [item for part in parts for item in part.rollouts]
        rollouts = [item for item in scored if item.logprobs is not None]
        if not rollouts:
            raise MoeExtError("The rollouts have no logprobs. Ask the engine for them.")
        generated = [len(item.token_ids) - item.prompt_length for item in scored]
        known = np.repeat([item.logprobs is not None for item in scored], generated)
        logprobs, mode = np.concatenate([part.logprobs for part in parts])[known], parts[0].mode
        shares = [part.report.metrics().get("moe/agreement", math.nan) for part in parts]
        findings = verdict.judge(
            rollouts,
            logprobs,
            partial(self.score, mode=mode),
            agreement=np.mean(shares) if mode == "r3" else None,
            temperature=self.temperature,
            max_k3=max_k3,
        )["findings"]
        for found in findings:
            message = f"Step {self.moe.step_number}: {verdict.describe(found, rollouts)}"
            if self._setup.plugin.strict or verdict.is_proved(found, rollouts):
                raise MoeExtError(message)
            if dist.get_rank() == 0:
                warnings.warn(message, MoeExtWarning, stacklevel=2)
        return ext.mismatch_metrics(logprobs, np.hstack([np.asarray(x.logprobs) for x in rollouts]))

    def train(self, old: Scores, advantages: ArrayLike, *, clip: float = 0.2) -> dict[str, float]:
        """One optimizer step on the clipped objective, routed as `old` was. Returns its metrics.

        `old` holds the old policy's log-probs, and `advantages` one value for each rollout. The
        metrics are `loss`, `clip_fraction`, `grad_norm` and the plugin's.
        """
        from megatron_moe_ext.launcher import logprobs, passes
        from megatron_moe_ext.launcher.batches import Dataset

        optimizer, moe, clip = self._require_optimizer(), self.moe, positive_number("clip", clip)
        _require_whole(old, "train")
        data = Dataset(old.rollouts, self._setup, old.own_routes if old.mode == "r2" else None)
        advantage = _one_each("advantages", advantages, len(old.rollouts), "rollout")[data.owners]
        old_logprobs = advantage.new_tensor(old.logprobs)

        def forward_step(batches: Any, chunk: Any) -> Any:
            batch = next(batches)
            loss = partial(clipped_loss, batch.places, old_logprobs, advantage, clip)
            return logprobs.forward(chunk, batch, [self.temperature]), loss

        optimizer.zero_grad()
        for chunk in self.model:
            chunk.zero_grad_buffer()
        batches = data.micro_batches()
        with moe.step([batch.samples for batch in batches], replay=old.mode != "off") as report:
            results = passes.forward_backward(forward_step, self.model, batches)
        grad_norm = float(optimizer.step()[1])
        if not math.isfinite(grad_norm):  # or the next checkpoint would replace a good one
            raise MoeExtError(
                f"The gradient's norm is {grad_norm} in step {moe.step_number - 1}, so the weights "
                "are spoilt. Resume from the last checkpoint with a lower lr."
            )
        totals = sum((result["totals"] for result in results), advantage.new_zeros(3))
        loss, clipped, tokens = passes.sum_over_ranks(totals).tolist()
        log = {"loss": loss / max(tokens, 1), "clip_fraction": clipped / max(tokens, 1)}
        return log | {"grad_norm": grad_norm} | report.metrics()

    def export(
        self, folder: PathLike, format: Literal["huggingface", "megatron"] = "huggingface"
    ) -> None:
        """Write the weights to a new or empty folder, whole or not at all.

        `huggingface` has the files and dtypes of `model`. `megatron` is a distributed checkpoint.
        """
        from megatron_moe_ext.launcher.export import export_for_megatron, export_weights

        self._require_finite()
        if format == "huggingface":
            export_weights(self.model, self._checkpoint, local_path(folder))
        elif format == "megatron":
            export_for_megatron(self.model, local_path(folder))
        else:
            raise MoeExtError(f"format is {format!r:.40}. Pass 'huggingface' or 'megatron'.")

    def save(self, folder: PathLike, experiment: Mapping[str, object] | None = None) -> None:
        """Add a checkpoint for `resume` to `folder`. Once it is whole, the one before goes.

        `experiment` holds the loop's own settings that decide the result, as plain values.
        """
        self._require_finite()
        saving.save(local_path(folder), self._state(experiment))

    def resume(
        self,
        folder: PathLike,
        experiment: Mapping[str, object] | None = None,
        *,
        until: float = math.inf,
    ) -> int:
        """Load the last checkpoint in `folder`, if any. Returns the next step's number, from 0.

        It refuses a checkpoint of another model, layout, dtype, temperature or `experiment`.
        `until` is the step at which your loop ends. The `lr` may differ while steps are left.
        """
        saving.load(local_path(folder), self._state(experiment), until)
        return self.moe.step_number

    def close(self) -> None:
        """Finish the plugin's files and free Megatron's groups, so that another policy can load."""
        from megatron.core import parallel_state

        if self._closed:
            return
        self.moe.detach()
        self._closed = True
        dist.barrier()
        parallel_state.destroy_model_parallel()

    def _state(self, experiment: Mapping[str, object] | None) -> saving.State:
        settings = {"temperature": self.temperature, "lr": self._setup.lr, **(experiment or {})}
        optimizer = self._require_optimizer()
        return saving.State(self.model, optimizer, self.moe, self._setup, settings)

    def _require_finite(self) -> None:
        finite = [weight.isfinite().all() for chunk in self.model for weight in chunk.parameters()]
        if not all(world.from_every_rank(bool(torch.stack(finite).all()))):
            raise MoeExtError(
                "The weights are not finite, and are not written. Resume from the last checkpoint."
            )

    def _require_optimizer(self) -> Any:
        if self.optimizer is None:
            raise MoeExtError("This policy has no optimizer. Pass lr to Policy().")
        return self.optimizer


def _require_whole(scores: Scores, method: str) -> None:
    if not isinstance(scores, Scores) or not scores._whole:
        raise MoeExtError(
            f"{method}() takes the result of score(rollouts, mode), with no mask or temperatures."
        )


def _one_each(name: str, values: ArrayLike, count: int, what: str) -> torch.Tensor:
    """`[count]` fp32 on the device."""
    array = number_array(name, values, kinds="iufb")
    if array.shape != (count,) or not np.isfinite(array).all():
        raise MoeExtError(f"Pass {name} as {count} finite values, one for each {what}.")
    return torch.tensor(array.tolist(), dtype=torch.float32, device=torch.cuda.current_device())
