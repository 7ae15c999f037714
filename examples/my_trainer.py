"""What integration.py takes for granted: a Megatron model, its batches and its schedule.

Your own trainer has all of this. This one uses the launcher's model and optimizer.
"""

import atexit
import os
import warnings
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

import megatron_moe_ext as ext
from megatron_moe_ext.launcher import Policy

warnings.filterwarnings("ignore", module="megatron\\.|torch")  # notes on optional GPU libraries
if torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    ext.cpu.enable()  # before Megatron is imported

CONFIG = {"balance_for": "tokens"}  # this model is too small for a replica to save time
DEMO = Path(ext.__file__).parent / "demo"


def build():
    policy = Policy(DEMO / "qwen3moe_dense0", parallel={"ep": os.environ["WORLD_SIZE"]}, lr=1e-6)
    atexit.register(dist.destroy_process_group)
    return policy.model, policy.optimizer


def rollouts():
    """This data-parallel rank's."""
    found, ranks = (
        list(ext.read_rollouts(DEMO / "qwen3moe_dense0.bf16.jsonl")),
        dist.get_world_size(),
    )
    mine = found[dist.get_rank() :: ranks][: len(found) // ranks]
    return [replace(item, last_loss=len(item.token_ids) - 1) for item in mine]


def forward_step(micro_batches, chunk):
    [rollout] = next(micro_batches)
    tokens = torch.tensor(rollout.token_ids, device=torch.cuda.current_device())[None]

    def loss_func(token_losses):
        generated = token_losses[0, rollout.prompt_length - 1 : -1]
        return generated.sum(), tokens.new_tensor(len(generated)).int(), {}

    return chunk(tokens, position_ids=None, attention_mask=None, labels=tokens.roll(-1)), loss_func


def forward_backward(chunks, micro_batches):
    from megatron.core.pipeline_parallel import get_forward_backward_func

    get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=iter(micro_batches),
        model=chunks,
        num_microbatches=len(micro_batches),
        seq_length=None,
        micro_batch_size=1,
    )


def log(metrics):
    for name, value in metrics.items() if dist.get_rank() == 0 else ():
        print(f"{name:36}{value:.3f}")
