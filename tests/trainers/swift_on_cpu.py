"""ms-swift's Megatron GRPO trainer, from its command-line options on, with no GPU.

Three things are replaced. Placeholders for Transformer Engine and Triton let mcore-bridge load, the
model is the tests' own Megatron model, and fixed samples take the place of vLLM and the rewards.
"""

import importlib
import itertools
import os
import sys
from unittest.mock import MagicMock

from tests.support import models, training
from tests.trainers import tokenizer

# isort: split
import numpy as np
import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from megatron.core import tensor_parallel
from megatron.core.extensions import transformer_engine
from megatron.core.models.common.embeddings import rope_utils

GPU_ONLY = """
transformer_engine transformer_engine.pytorch transformer_engine.pytorch.attention
triton triton.language
"""

with pytest.MonkeyPatch.context() as patch:
    import swift.model  # noqa: F401  Before the placeholder, which peft would take for real.

    # Put back afterwards: mcore-bridge's version takes the positions of its own model class.
    patch.setattr(rope_utils, "_apply_rotary_pos_emb_thd", rope_utils._apply_rotary_pos_emb_thd)
    for name in GPU_ONLY.split():
        patch.setitem(sys.modules, name, MagicMock(__version__="0.0.0", __spec__=None))
    for name in ["TEGroupedLinear", "TEColumnParallelGroupedLinear", "TERowParallelGroupedLinear"]:
        patch.setattr(transformer_engine, name, type(name, (), {}))
    from swift.megatron import trainers, utils
    from swift.megatron.pipelines.train.rlhf import MegatronRLHF
    from swift.megatron.trainers import base, rlhf_mixin
    from swift.rl_core.data import GRPOSample
    from swift.rlhf_trainers.utils import collate_to_grpo_micro_batch

    importlib.import_module("swift.rlhf_trainers.grpo_trainer")  # once, rather than in every rank


def pipeline(setup, folder, **options):
    """ms-swift's `megatron rlhf`, up to its template. Loads `external_plugins`."""
    folder = folder / str(dist.get_rank())
    tokenizer.write_model_folder(folder)
    os.environ.update(
        HF_HUB_OFFLINE="1", RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size())
    )
    os.environ.update(LOCAL_RANK=os.environ["RANK"], LOCAL_WORLD_SIZE=os.environ["WORLD_SIZE"])
    defaults = dict(
        rlhf_type="grpo",
        model=folder,
        model_type="qwen3_moe",
        template="default",
        use_chat_template=False,
        output_dir=folder / "output",
        add_version=False,
        check_model=False,
        dataset=folder / "unused.jsonl",
        torch_dtype="float32",
        bf16=False,
        fp16=False,
        tensor_model_parallel_size=setup.tp,
        sequence_parallel=True,
        pipeline_model_parallel_size=setup.pp,
        context_parallel_size=setup.cp,
        expert_model_parallel_size=setup.ep,
        padding_free=setup.batching == "packed",
        micro_batch_size=setup.batch_size,
        global_batch_size=8,
        num_generations=2,
        max_length=64,
        max_completion_length=16,
        use_vllm=True,
        vllm_mode="colocate",
        reward_funcs="repetition",
        loss_type="dapo",
        beta=1e-30,  # runs the reference model, and leaves the gradient alone
        temperature=1.0,
        train_iters=9,
        lr=0.0,
        report_to="tensorboard",
        tensorboard_dir=folder.parent / "board",
        eval_iters=1,
        logging_steps=1,
        clip_grad=0.0,
        use_distributed_optimizer=False,
    )
    words = [(f"--{key}", str(value)) for key, value in (defaults | options).items()]
    return MegatronRLHF([word for pair in words for word in pair])


def collate(template, args, tokens, routes):
    """ms-swift's micro-batch of these sequences, in which all but the first token have a loss."""
    samples = [
        GRPOSample(
            messages=[],
            encoded=dict(
                input_ids=part.tolist(), labels=[-100, *part[1:].tolist()], length=len(part)
            ),
            routed_experts=ids,
        )
        for part, ids in zip(tokens, routes, strict=True)
    ]
    padding = utils.get_padding_to(args)
    return collate_to_grpo_micro_batch(
        samples,
        template,
        device="cpu",
        padding_to=padding,
        router_replay_mode=args.router_replay_mode,
    )


class FixedSamples:
    """With every advantage 1, GRPO's gradient is that of the mean negative log-probability."""

    samples = ()

    def prompt(self, sample):
        return 1

    def _init_rollout_engine(self):
        self._init_rollout_params()
        self.use_gym_env, self.disable_rollout_importance_sampling = False, True

    def _generate_completions(self, requests):
        mine = self.samples[mpu.get_data_parallel_rank() :: mpu.get_data_parallel_world_size()]
        first = self._get_rollout_group().rank() * len(requests)
        for i, request in enumerate(requests, first):
            sample = mine[i]
            prompt, response = np.split(sample.tokens, [self.prompt(sample)])
            request.messages = [
                {"role": role, "content": " ".join(f"{token:02}" for token in part)}
                for role, part in [("user", prompt), ("assistant", response)]
            ]
            request.response_token_ids, request.routed_experts = response.tolist(), sample.ids
            if sample.logprobs is not None:
                request.rollout_logprobs = [sample.logprobs.tolist()]
            request.request_id = f"request-{i}"
        return requests

    def _compute_advantages(self, samples, rewards, kl_values):
        return torch.ones(len(samples))

    def _generate_and_score_completions(self, prompts):
        batches = super()._generate_and_score_completions(prompts)
        self.scored = [batch["grpo_batch"] for batch in batches]
        self.after_scoring()
        return batches

    def prompts(self):
        rows = [{"messages": [{"role": "user", "content": "00"}]}] * self.micro_batch_size
        return itertools.repeat(rows)

    def run(self, steps=1):
        for _ in range(steps):
            self.run_train_step(self.prompts(), self.prompts())
        self.finalize_training()

    def after_scoring(self):
        pass

    def scored_loss(self, name):
        """The mean negative log-probability that a scoring pass found, over all ranks."""
        total = torch.zeros(2)
        for batch in self.scored if mpu.is_pipeline_last_stage() else ():
            mask = batch.completion_mask
            total += torch.stack([-(getattr(batch, name) * mask).sum(), mask.sum()])
        dist.all_reduce(total)
        return float(total[0] / total[1])


def prepare(setup, folder, mode, **options):
    """The arguments and the template of a trainer that will get the tests' model."""
    run = pipeline(setup, folder, router_replay_mode=mode, **options)
    tensor_parallel.model_parallel_cuda_manual_seed(0)  # ms-swift does so only on a GPU
    settings = {
        "variable_seq_lengths": True,
        "calculate_per_token_loss": False,
        "moe_enable_routing_replay": mode != "disabled",
    }

    def build(args, hf_config):
        chunks = models.build(models.Setup(**vars(setup) | {"run": settings | setup.run}))
        chunks[0].config.bridge = MagicMock()  # loads weights, which these have already
        return chunks

    base.get_mcore_model = rlhf_mixin.get_mcore_model = build
    base.warmup_jit_function = lambda config, args: None
    return run.args, run.template


def trainer(setup, folder, mode, **options):
    args, template = prepare(setup, folder, mode, **options)
    # As in ms-swift, the GRPO trainer is first imported now, after the plugins.
    kind = type("Trainer", (FixedSamples, trainers.MegatronGRPOTrainer), {})
    result = kind(args, template, vllm_client=None)
    dense = not setup.settings["num_moe_experts"]
    result.samples = training.samples(models.Setup() if dense else setup)
    result.setup_model_training()
    return result
