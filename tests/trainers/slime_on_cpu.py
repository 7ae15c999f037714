"""The training actor of slime or miles, from its command line on, with no GPU.

Three things are replaced. The model is the tests' own and loads no checkpoint, fixed samples take
the place of SGLang, and the actor is called in this process, as an instance of Ray's subclass.
"""

import importlib
import importlib.util
import os
import shutil
import sys
from types import SimpleNamespace

from tests.trainers import megatron_on_cpu  # noqa: F401

# isort: split
import numpy as np
import pytest
import ray
import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from megatron.core import tensor_parallel
from megatron.core.fusions import fused_cross_entropy
from megatron.core.transformer.moe.router import TopKRouter
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast, Qwen3MoeConfig

from tests.support import models, oracle, training
from tests.trainers.placeholders import standing_in

NAME = "miles" if importlib.util.find_spec("miles") else "slime"
ABSENT = "triton torch_memory_saver sglang sglang_router mooncake polars"
# What no flag gives: 32 bits, and each whole gradient on every rank.
OVERRIDES = dict(bf16=False, params_dtype=torch.float32, use_distributed_optimizer=False)


def _module(name):
    return importlib.import_module(f"{NAME}.{name}")


with standing_in(ABSENT):
    actors, passes = (_module(f"backends.megatron_utils.{name}") for name in ("actor", "model"))
    arguments, types = _module("utils.arguments"), _module("utils.types")
    rollouts = _module("ray.rollout" if NAME == "slime" else "ray.rollout.train_data_conversion")
# Its proxy for a process group predates these names of torch's.
for _name in ("all_gather_single", "reduce_scatter_single", "all_to_all_single"):
    _forward = property(lambda proxy, name=_name: getattr(proxy.group, name))
    setattr(_module("utils.reloadable_process_group").ReloadableProcessGroup, _name, _forward)
# miles' choice of Megatron's two cross-entropies rounds its gradient to 16 bits.
fused_cross_entropy.fused_vocab_parallel_cross_entropy = lambda logits, tokens, group: (
    tensor_parallel.vocab_parallel_cross_entropy(logits, tokens)
)
# Ray makes this class before the trainer reads its options.
Actor = ray.remote(actors.MegatronTrainRayActor).__ray_metadata__.modified_class


def reference(setup):
    """The oracle forces routes through Megatron's `router_replay`, which miles' fork never asks."""
    with pytest.MonkeyPatch.context() as patch:
        if NAME == "miles":
            manager, stock = actors.routing_replay_manager, TopKRouter.routing

            def routing(router, *args, **kwargs):
                forced = router.router_replay.get_replay_topk
                manager.get_topk_fn = lambda own, return_probs: lambda *given: forced(*given, own)
                return stock(router, *args, **kwargs)

            patch.setattr(TopKRouter, "routing", routing)
        return oracle.reference(setup)


def _write_model_folder(folder, settings):
    words = Tokenizer(WordLevel({str(i): i for i in range(models.VOCABULARY)}, "0"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0").save_pretrained(folder)
    sizes = dict(hidden_size=32, intermediate_size=32, moe_intermediate_size=16)
    config = Qwen3MoeConfig(
        num_hidden_layers=settings["num_layers"], num_attention_heads=4, rms_norm_eps=1e-5, **sizes
    )
    config.save_pretrained(folder)
    (folder / "latest_checkpointed_iteration.txt").write_text("release")


def parse(setup, folder, flags):
    settings = setup.settings
    shutil.rmtree(folder, ignore_errors=True)
    _write_model_folder(folder, settings)
    line = f"""
        --hf-checkpoint {folder} --ref-load {folder} --debug-train-only
        --actor-num-nodes 1 --actor-num-gpus-per-node {setup.world} --num-gpus-per-node 1
        --num-layers {settings["num_layers"]} --hidden-size 32 --ffn-hidden-size 32
        --num-attention-heads 4 --moe-ffn-hidden-size 16 --vocab-size {models.VOCABULARY}
        --num-experts {settings["num_moe_experts"]} --moe-router-topk {settings["moe_router_topk"]}
        --moe-layer-freq {str(settings["moe_layer_freq"]).replace(" ", "")}
        --disable-bias-linear --untie-embeddings-and-output-weights --position-embedding-type rope
        --tensor-model-parallel-size {setup.tp} --pipeline-model-parallel-size {setup.pp}
        --context-parallel-size {setup.cp} --expert-model-parallel-size {setup.ep}
        --expert-tensor-parallel-size 1 --sequence-parallel --distributed-backend gloo
        --num-rollout 9 --rollout-batch-size 8 --n-samples-per-prompt 1 --global-batch-size 8
        --micro-batch-size 2 --data-pad-size-multiplier 4 --disable-rewards-normalization
        --calculate-per-token-loss --kl-coef 1e-30 --lr 0 --clip-grad 0
        --use-tensorboard --tb-project-name {folder} --tb-experiment-name run
    """
    if setup.vpp > 1:
        line += f" --num-virtual-stages-per-pipeline-rank {setup.vpp}"
    sys.argv = ["train.py", *line.split(), *flags.split()]
    os.environ.update(CUDA_DEVICE_MAX_CONNECTIONS="1", TENSORBOARD_DIR=str(folder.parent / "board"))
    arguments.sglang_validate_args = lambda args: None
    with standing_in(ABSENT):
        args = arguments.parse_args()
    vars(args).update(OVERRIDES)
    return args


def _use_the_cpu():
    """slime takes other devices through a registry. Its groups are then proxies, as on a GPU."""
    accelerator = _module("utils.accelerator")

    class Cpu(accelerator.CUDAAccelerator):
        name = device_type = "cpu"
        communication_backend_name = "gloo"

        def is_available(self):
            return True

        def current_device(self):
            return torch.device("cpu")

        device = device_name = lambda self, index=None: "cpu"

    accelerator.register_accelerator("cpu", Cpu, communication_backends=("gloo",))
    os.environ["SLIME_ACCELERATOR"] = "cpu"


def actor(setup, folder, flags, hook=True, role="actor"):
    """After `init`. `gradients` holds those of its last step, and `scored` its log-probs."""
    if hook:
        flags += f" --custom-megatron-init-path megatron_moe_ext.integrations.{NAME}.init"
    if NAME == "slime":
        _use_the_cpu()
    args = parse(setup, folder / str(dist.get_rank()), flags)
    if NAME == "slime" and args.use_routing_replay and role == "actor":
        os.environ["ENABLE_ROUTING_REPLAY"] = "1"  # as its driver does for Ray

    def build(provider, kind):
        built = models.Setup(**vars(setup) | {"run": {"variable_seq_lengths": True} | setup.run})
        return models.with_ddp(models.build(built), built)

    passes.get_model = build
    passes.load_checkpoint = actors.load_checkpoint = lambda *args, **kwargs: (0, 0)
    for name in ("UpdateWeightFromDistributed", "UpdateWeightFromTensor"):
        setattr(actors, name, lambda *args, **kwargs: SimpleNamespace(pop_metrics=dict))
    ray.put = ray.get = lambda value: value
    ray.get_gpu_ids = lambda: [0]
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"

    world, rank, start = dist.get_world_size(), dist.get_rank(), dist.init_process_group
    dist.init_process_group = lambda **options: None if dist.is_initialized() else start(**options)
    with standing_in(ABSENT):
        if NAME == "slime":
            result = Actor(world, rank, "127.0.0.1", 0)
            options = {}
        else:
            result = Actor(args, world, rank, "127.0.0.1", 0, None, role, 0)
            options = {"indep_dp_info": actors.IndepDPInfo.create_trivial()}
        result.init(args, role, with_ref=role == "actor", **options)

    step, advantages = result.optimizer.step, actors.compute_advantages_and_returns

    def note_gradients():
        result.gradients = training.gradients(result.model, setup)
        return step()

    def note_scores(args, rollout_data):
        result.scored = rollout_data
        result.after_scoring()
        return advantages(args, rollout_data)

    result.optimizer.step, actors.compute_advantages_and_returns = note_gradients, note_scores
    result.after_scoring = lambda: None
    return result


def train(actor, samples, rollout_id=0, prompts=None):
    """With every reward 1, the gradient is that of the mean negative log-probability."""
    args, prompts = actor.args, prompts or [1] * len(samples)
    samples = [
        types.Sample(
            index=index,
            tokens=sample.tokens.tolist(),
            response_length=len(sample.tokens) - prompts[index],
            reward=1.0,
            rollout_log_probs=None if sample.logprobs is None else sample.logprobs.tolist(),
            rollout_routed_experts=None if sample.ids is None else sample.ids.astype(np.int32),
        )
        for index, sample in enumerate(samples)
    ]
    if NAME == "slime":
        manager = object.__new__(rollouts.RolloutManager.__ray_metadata__.modified_class)
        vars(manager).update(args=args, train_parallel_config=actor.train_parallel_config)
        manager.custom_convert_samples_to_train_data_func = None
        manager.custom_reward_post_process_func = None
        data = manager._split_train_data_by_dp(manager._convert_samples_to_train_data(samples))
    else:
        data = rollouts.convert_samples_to_train_data(args, samples, {}, None, None)
        data = rollouts.split_train_data_by_dp(args, data, actor.train_parallel_config)
    with standing_in(ABSENT):
        actor.train(rollout_id, data)


def scored_loss(actor, key="log_probs"):
    """The mean negative log-probability that a scoring pass found, over all ranks."""
    found = [None] * dist.get_world_size()
    mine = [value for part in actor.scored.get(key, []) for value in part.tolist()]
    dist.all_gather_object(found, mine * (mpu.get_tensor_model_parallel_rank() == 0))
    return -float(np.concatenate(found).mean())
