"""NeMo-RL's `Policy` and its Megatron worker, from the example config on, with no GPU.

The model is the tests' own, in place of all that Megatron-Bridge sets up. Fixed samples take the
place of vLLM. In place of Ray, every rank has a `Policy` that calls this rank's worker.
"""

import importlib
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

from tests.support import models, training
from tests.trainers import cuda_queries  # noqa: F401
from tests.trainers.placeholders import standing_in

# isort: split
import ray
import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from omegaconf import OmegaConf
from ray import cloudpickle

LOGGERS = "mlflow swanlab wandb matplotlib prometheus_client"
_builders = []


def _build(policy_cfg, megatron_cfg, *args, **kwargs):
    return _builders[-1](policy_cfg, megatron_cfg)


with standing_in(f"triton megatron.bridge tensordict datasets {LOGGERS}"):
    import megatron.training  # noqa: F401  Megatron looks for it later, where it is on the path.
    import nemo_rl.models.megatron.setup

    # Before the worker takes it, because `moe-ext run` wraps it at that moment.
    nemo_rl.models.megatron.setup.setup_model_and_optimizer = _build
    from nemo_rl.algorithms.loss.loss_functions import NLLLossFn
    from nemo_rl.distributed.batched_data_dict import BatchedDataDict
    from nemo_rl.distributed.ray_actor_environment_registry import get_actor_python_env
    from nemo_rl.models.generation.vllm.utils import pad_and_align_routed_expert_indices
    from nemo_rl.models.megatron.config import ModelAndOptimizerState, RuntimeConfig
    from nemo_rl.models.megatron.router_replay import validate_router_replay_config
    from nemo_rl.models.policy import lm_policy
    from nemo_rl.models.policy.workers import megatron_policy_worker as workers
    from nemo_rl.utils.config import load_config, register_omegaconf_resolvers

EXAMPLE = Path(nemo_rl.__file__).parents[1] / "examples/configs/grpo_math_1B_megatron.yaml"
LOSS = NLLLossFn()


def _config(setup, replay, changes):
    register_omegaconf_resolvers()
    overrides = {
        "train_global_batch_size": 8,
        "train_micro_batch_size": 2,
        "logprob_batch_size": 2,
        "max_total_sequence_length": 16,
        "make_sequence_length_divisible_by": 2 * setup.cp * setup.tp,
        "router_replay": {"enabled": replay},
        "sequence_packing": {"enabled": setup.batching == "packed"},
        "megatron_cfg": {
            "tensor_model_parallel_size": setup.tp,
            "pipeline_model_parallel_size": setup.pp,
            "context_parallel_size": setup.cp,
            "expert_model_parallel_size": setup.ep,
            "sequence_parallel": setup.tp > 1,
            "distributed_data_parallel_config": {"overlap_grad_reduce": False},  # as it is built
        },
    }
    whole = OmegaConf.merge(load_config(EXAMPLE), {"policy": overrides}, {"policy": changes})
    return OmegaConf.to_container(whole, resolve=True)["policy"]


def _replace_the_bridge(setup, steps_done):
    def settings(config, *args):
        validate_router_replay_config(config)
        bridge = MagicMock()
        bridge.model.moe_enable_routing_replay = config["router_replay"]["enabled"]
        return RuntimeConfig(bridge, MagicMock(), torch.float32, *[False] * 4, None, 64)

    def build(policy_cfg, megatron_cfg):
        run = {
            "variable_seq_lengths": True,
            "moe_enable_routing_replay": megatron_cfg.model.moe_enable_routing_replay,
        }
        built = models.Setup(**vars(setup) | {"run": run | setup.run})
        [model] = models.with_ddp(models.build(built), built)
        optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.0, clip_grad=0.0), [model])
        schedule = (0, 1, "constant", 0.0, 0.0, 1, "constant")
        scheduler = OptimizerParamScheduler(optimizer, 0.0, 0.0, 0.0, *schedule)
        scheduler.step(steps_done * policy_cfg["train_global_batch_size"])  # as a checkpoint does
        state = SimpleNamespace(straggler_timer=None, cfg=megatron_cfg)
        workers.setup_reference_model_state = lambda *args, **kwargs: model.state_dict()
        return ModelAndOptimizerState(state, model, optimizer, scheduler, {}, None)

    def nothing(*args, **kwargs):
        pass

    _builders.append(build)
    vars(workers).update(
        apply_transformer_engine_patch=nothing,
        setup_distributed=nothing,
        validate_model_paths=lambda config: (None, None, True),
        handle_model_import=nothing,
        validate_and_set_config=settings,
        finalize_megatron_setup=lambda *_: (None, None, False, mpu.get_data_parallel_world_size()),
        get_rank_safe=dist.get_rank,
        get_pg_collection=lambda model: model.module.pg_collection,
        logical_and_across_model_parallel_group=lambda value, mp_group: value,
        reduce_max_stat_across_model_parallel_group=lambda value, mp_group: value,
        _model_self_packs_for_cp=lambda model: False,
    )


class _ThisRank:
    """In place of `RayWorkerGroup`."""

    def __init__(self, cluster, builder, **options):
        self.cluster, name = cluster, builder.ray_actor_class_fqn
        assert "mcore" in get_actor_python_env(name)
        module, _, attribute = name.rpartition(".")
        kind = getattr(importlib.import_module(module), attribute).__ray_metadata__.modified_class
        sent = cloudpickle.dumps(kind)
        # A worker is another process, which has imported only what the class refers to.
        ours = "megatron_moe_ext.integrations.nemo_rl"
        assert (ours in sys.modules) == (ours.encode() in sent)
        here = torch.cuda.current_device
        torch.cuda.current_device = lambda: (
            0 if sys._getframe(1).f_globals is vars(workers) else here()
        )
        self.worker = cloudpickle.loads(sent)(*builder.args, **builder.kwargs)
        torch.cuda.current_device = here

    def run_all_workers_sharded_data(self, method, data, common_kwargs=None, **axes):
        mine = data[mpu.get_data_parallel_rank()]
        result = getattr(self.worker, method)(data=mine, **common_kwargs or {})
        results = [None] * mpu.get_data_parallel_world_size()
        dist.all_gather_object(results, result, mpu.get_data_parallel_group())
        return results

    def get_all_worker_results(self, results):
        return results

    def shutdown(self, **options):
        pass


def policy(setup, replay=True, hook=True, steps_done=0, **changes):
    _replace_the_bridge(setup, steps_done)
    os.environ.update(TORCH_CUDA_ARCH_LIST="9.0", NRL_DISABLE_NUMA_BINDING="1")
    ray.get_gpu_ids = lambda: [0]
    lm_policy.RayWorkerGroup, lm_policy.RayQueue = _ThisRank, list
    lm_policy.FLOPTracker.from_config = lm_policy.get_default_hf_config = lambda *args: None
    extension = None
    if hook:
        from megatron_moe_ext.integrations.nemo_rl import worker_extension

        extension = worker_extension()
    cluster = SimpleNamespace(world_size=dist.get_world_size, _sorted_bundle_indices=None)
    tokenizer = SimpleNamespace(pad_token="0")
    config = _config(setup, replay, changes)
    result = lm_policy.Policy(cluster, config, tokenizer, worker_extension_cls_fqn=extension)
    result.model = result.worker_group.worker.model
    return result


def batch(samples, routes=True, prompts=None):
    """With the routes as NeMo-RL's vLLM worker pads them."""
    lengths = torch.tensor([len(sample.tokens) for sample in samples])
    tokens = torch.zeros(len(samples), training.WIDTH, dtype=torch.long)
    for row, sample in zip(tokens, samples, strict=True):
        row[: len(sample.tokens)] = torch.from_numpy(sample.tokens)
    data = BatchedDataDict(
        input_ids=tokens,
        input_lengths=lengths,
        token_mask=(torch.arange(training.WIDTH) < lengths[:, None]).float(),
        sample_mask=torch.ones(len(samples)),
    )
    if prompts:
        data["token_mask"] *= torch.arange(training.WIDTH) >= torch.tensor(prompts)[:, None]
    if routes:
        sizes = dict(padded_length=training.WIDTH, device="cpu")
        replies = [(SimpleNamespace(routed_experts=s.ids), len(s.tokens)) for s in samples]
        data["routed_experts"] = torch.stack(
            [
                pad_and_align_routed_expert_indices(None, reply, valid_length=length, **sizes)
                for reply, length in replies
            ]
        )
    return data


def mean_loss(logprobs, data):
    mask = data["token_mask"][:, 1:]
    return float(-(logprobs[:, 1:] * mask).sum() / mask.sum())
