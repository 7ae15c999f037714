"""A trainer as a user would write it: its own packing, Megatron's schedule, and the plugin."""

from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from tests.support import models

# isort: split
import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func

import megatron_moe_ext as ext

WIDTH = 16
# `samples` has random routes with gaps, which the default settings rightly stop.
UNCHECKED = {"min_agreement": 0, "max_fallback_fraction": 1}


@dataclass
class Sample:
    tokens: np.ndarray  # [T]
    ids: np.ndarray  # [T - 1, all layers, K], as an engine gives them
    logprobs: np.ndarray | None = None  # [T - 1], the engine's


def samples(setup, seed=0, count=8, gaps=True):
    """Random routes that favour the low experts and never use the last one.

    Only the first four have gaps, so a step has layers whose sizes are known and others.
    """
    rng, settings = np.random.default_rng(seed), setup.settings
    experts, topk = settings["num_moe_experts"], settings["moe_router_topk"]
    result = []
    for number, length in enumerate(rng.integers(3, WIDTH - 1, count)):
        shape = (length - 1, settings["num_layers"])
        keys = rng.gumbel(size=(*shape, experts - 1)) + np.linspace(2.5, 0, experts - 1)
        ids = np.argsort(-keys)[..., :topk]
        if gaps:
            for absent in (0, -1):  # 0 was never written
                ids[(rng.random(shape) < 0.03) & (number < 4)] = absent
        ids[:, np.array(settings["moe_layer_freq"]) == 0] = 0
        result.append(Sample(rng.integers(models.VOCABULARY, size=length), ids))
    return result


@dataclass(eq=False)
class MicroBatch:
    inputs: dict
    mask: torch.Tensor
    routes: list
    extra: dict  # for replay and record
    samples: list | None = None

    @property
    def lengths(self):
        return [routes.num_tokens for routes in self.routes]


def _slot(sample, size, offset, setup):
    """[5, size / cp]: tokens, labels, positions, loss mask and offsets."""
    slot = np.zeros((5, size), dtype=np.int64)
    length = 0 if sample is None else len(sample.tokens)
    slot[2], slot[4] = np.arange(size), -1
    if length:
        slot[0, :length], slot[1, : length - 1] = sample.tokens, sample.tokens[1:]
        slot[3, : length - 1], slot[4, :length] = 1, offset + np.arange(length)
    if setup.cp == 1 or "linear_cp_layout" in setup.run:
        return slot
    parts, rank = np.split(slot, 2 * setup.cp, axis=1), mpu.get_context_parallel_rank()
    return np.hstack([parts[rank], parts[-1 - rank]])


def _both_cp_layouts(bounds, setup):
    """What a `HybridModel` needs to turn a packed row from contiguous to zigzag and back."""
    from megatron.core.context_parallel.utils import get_batches_on_this_cp_rank

    return get_batches_on_this_cp_rank(
        {"cu_seqlens": bounds[None], "max_seqlen": bounds.diff().max()},
        boundary_layout="contiguous",
        additional_layouts=["zigzag"],
        dynamic_cp=False,
        cp_group=mpu.get_context_parallel_group(),
        sequence_parallel=setup.tp > 1,
        tp_group=mpu.get_tensor_model_parallel_group(),
        tp_cp_group=mpu.get_tensor_and_context_parallel_group(),
    )


def micro_batch(group, setup):
    """`batching` is padded, packed (with a fake tail sequence), or reversed (by token_index)."""
    device, lengths = torch.cuda.current_device(), [len(sample.tokens) for sample in group]
    offsets, sizes, members = np.cumsum([0, *lengths]).tolist(), [WIDTH] * len(group), list(group)
    if setup.batching == "packed":
        sizes = [length + -length % (2 * setup.cp * setup.tp) for length in lengths]
        sizes.append(WIDTH * len(group) + 8 - sum(sizes))
        members.append(None)
    slots = [_slot(*args, setup) for args in zip(members, sizes, offsets, strict=False)]
    if setup.batching == "reversed":
        slots.reverse()
    whole = np.hstack(slots)[:, None] if setup.batching == "packed" else np.stack(slots, axis=1)
    if "linear_cp_layout" in setup.run:  # contiguous: one slice of the whole row
        whole = np.split(whole, setup.cp, axis=2)[mpu.get_context_parallel_rank()].copy()
    tokens, labels, positions, mask, index = torch.from_numpy(whole).to(device)
    inputs = dict(input_ids=tokens, position_ids=positions, attention_mask=None, labels=labels)
    if setup.settings.get("mtp_num_layers"):
        inputs["loss_mask"] = mask.float()
    if setup.batching == "packed":
        bounds = torch.tensor([0, *sizes], device=device).cumsum(0).int()
        # Without it, these releases carry Mamba's state from one sequence into the next.
        needs_total = "pattern" in setup.model and (0, 17) <= models.VERSION < (0, 20)
        total = {"total_tokens": sum(sizes)} if needs_total else {}
        inputs["packed_seq_params"] = PackedSeqParams(
            "thd", bounds, bounds, bounds, bounds, max(sizes), max(sizes), **total
        )
        if setup.run.get("linear_cp_layout") != setup.run.get("attention_cp_layout"):
            inputs["cp_batch"] = _both_cp_layouts(bounds, setup)
    rows = setup.moe_layers if setup.moe_rows_only else slice(None)
    described = [
        ext.Sample(item.tokens, routes=item.ids[:, rows], last_loss=len(item.tokens) - 1)
        for item in group
    ]
    extra = {"token_index": index} if setup.batching == "reversed" else {}
    return MicroBatch(inputs, mask, [item.routes for item in described], extra, described)


def micro_batches(data, setup):
    """This DP rank's share."""
    size = setup.batch_size
    groups = [data[i : i + size] for i in range(0, len(data), size)]
    mine = groups[mpu.get_data_parallel_rank() :: mpu.get_data_parallel_world_size()]
    return [micro_batch(group, setup) for group in mine]


def replaying(moe):
    return lambda batch, chunk: moe.replay(batch.routes, **batch.extra)


@contextmanager
def noting(context, note):
    with context as value:
        yield
    note(value)


def forward_backward(model, batches, routing=None, forward_only=False):
    """The mean loss over all ranks. `routing(batch, chunk)` gives each forward's context."""
    total = torch.zeros(2, device=torch.cuda.current_device())

    def forward_step(batches, chunk, return_schedule_plan=False):
        batch = next(batches)

        def loss(losses):
            summed, tokens = (losses * batch.mask).sum(), batch.mask.sum().int()
            total.add_(torch.stack([summed.detach(), tokens]))
            return summed, tokens, {}

        with routing(batch, chunk) if routing else nullcontext():
            run = chunk.build_schedule_plan if return_schedule_plan else chunk
            return run(**batch.inputs), loss

    for chunk in model if not forward_only else ():
        chunk.zero_grad_buffer()
    size, length = batches[0].mask.shape
    with torch.set_grad_enabled(not forward_only):
        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=[iter(batches) for _ in model],
            model=model,
            num_microbatches=len(batches),
            seq_length=length * mpu.get_context_parallel_world_size(),
            micro_batch_size=size,
            forward_only=forward_only,
        )
    dist.all_reduce(total)
    return float(total[0] / total[1])


def gradients(model, setup):
    return {
        name: tensor.main_grad.float().cpu().clone()
        for chunk in model
        for name, tensor in models.tensors(chunk, setup).items()
        if hasattr(tensor, "main_grad")
    }


def assert_close(found, wanted, tolerance=1e-5):
    """Each tensor, relative to its own largest value."""
    for name, tensor in found.items():
        error, scale = (tensor - wanted[name]).abs().max(), wanted[name].abs().max()
        assert error <= tolerance * scale, f"{name} is off by {error:.2g} of {scale:.2g}"
