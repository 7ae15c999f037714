"""verl's workers, from its Hydra options on, with no GPU.

The model is the tests' own Megatron model, because verl's bridges need Transformer Engine. Each
rank calls its worker with fixed samples, in place of Ray, the driver and the rollout engine.
"""

import importlib
import os

from tests.support import models, training
from tests.trainers import cuda_queries, tokenizer  # noqa: F401

# isort: split
import hydra
import numpy as np
import torch
import torch.distributed as dist
import verl
from megatron.core import parallel_state as mpu
from megatron.core import tensor_parallel
from verl.models.mcore import patch
from verl.utils import tensordict_utils
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.metric import reduce_metrics
from verl.workers import engine_workers
from verl.workers.engine.megatron import MegatronEngine
from verl.workers.utils.padding import (
    left_right_2_no_padding,
    no_padding_2_padding,
    response_from_nested,
)

RUN = {"variable_seq_lengths": True, "calculate_per_token_loss": False}


def load_integration():
    """verl reads its option on import, which this process has done already."""
    os.environ["VERL_USE_EXTERNAL_MODULES"] = "megatron_moe_ext.integrations.verl"
    importlib.reload(verl)


def _config(setup, folder, mode, flags):
    sizes = dict(
        tensor_model_parallel_size=setup.tp,
        pipeline_model_parallel_size=setup.pp,
        virtual_pipeline_model_parallel_size=setup.vpp if setup.vpp > 1 else "null",
        context_parallel_size=setup.cp,
        expert_model_parallel_size=setup.ep,
        expert_tensor_parallel_size=setup.etp,
        use_distributed_optimizer=False,
    )
    words = f"""
        model.path={folder} model.use_remove_padding=True rollout.name=vllm
        actor.megatron.router_replay.mode={mode} actor.use_dynamic_bsz=True
        actor.ppo_max_token_len_per_gpu=24 rollout.log_prob_max_token_len_per_gpu=30
        actor.optim.lr=0 actor.optim.clip_grad=0 actor.optim.total_training_steps=9 {flags}
    """.split()
    words += [f"{role}.megatron.{k}={v}" for role in ("actor", "ref") for k, v in sizes.items()]
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        overrides = ["model_engine=megatron", *(f"actor_rollout_ref.{word}" for word in words)]
        return hydra.compose("ppo_trainer", overrides)


def _replace_model(setup):
    def configure(engine):
        engine.is_value_model = engine.model_config.model_type == "value_model"
        engine.share_embeddings_and_output_weights, engine.param_dtype = False, torch.float32
        engine.bridge = object()  # only checkpoints use it
        engine.provider = engine.peft_cls = engine.tf_config = None

    def build(engine):
        tensor_parallel.model_parallel_cuda_manual_seed(0)  # verl does these two only on a GPU
        patch.apply_patch_megatron_recomputation_backward()
        run = RUN | {"moe_enable_routing_replay": engine.enable_routing_replay} | setup.run
        mine = models.Setup(**vars(setup) | {"run": run})
        chunks = models.build(mine)
        engine.tf_config = chunks[0].config
        return chunks if engine.engine_config.forward_only else models.with_ddp(chunks, mine)

    def step(engine, stock=MegatronEngine.optimizer_step):
        engine.gradients = training.gradients(engine.module, setup)  # verl clears them
        return stock(engine)

    MegatronEngine._build_tf_config, MegatronEngine._build_megatron_module = configure, build
    MegatronEngine.optimizer_step = step


def worker(setup, folder, mode, flags="", role="actor"):
    """`flags` are Hydra options under `actor_rollout_ref`."""
    folder = folder / f"model{dist.get_rank()}"
    tokenizer.write_model_folder(folder)
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    os.environ.update(HF_HUB_OFFLINE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # never used
    _replace_model(setup)
    config = _config(setup, folder, mode, flags)
    if role == "critic":
        actor = omega_conf_to_dataclass(config.actor_rollout_ref.actor)
        settings = engine_workers.TrainingWorkerConfig(
            model_type="value_model",
            model_config=omega_conf_to_dataclass(config.actor_rollout_ref.model),
            engine_config=actor.engine,
            optimizer_config=actor.optim,
            checkpoint_config=actor.checkpoint,
        )
        result = engine_workers.TrainingWorker(settings)
        result.reset()
        return result
    result = engine_workers.ActorRolloutRefWorker(config.actor_rollout_ref, role)
    result.init_model()
    return result


def jagged(parts):
    return torch.nested.as_nested_tensor([torch.as_tensor(p) for p in parts], layout=torch.jagged)


def batch(samples, routes=True, prompt=lambda sample: 1, padded=False):
    """This DP rank's share, as the driver sends it. The older driver starts from padded rows."""
    mine = samples[mpu.get_data_parallel_rank() :: mpu.get_data_parallel_world_size()]
    columns = dict(
        input_ids=[sample.tokens for sample in mine],
        position_ids=[np.arange(len(sample.tokens)) for sample in mine],
        prompts=[sample.tokens[: prompt(sample)] for sample in mine],
        responses=[sample.tokens[prompt(sample) :] for sample in mine],
        response_mask=[np.ones_like(sample.tokens[prompt(sample) :]) for sample in mine],
    )
    if mine[0].logprobs is not None:
        columns["rollout_log_probs"] = [sample.logprobs[prompt(sample) - 1 :] for sample in mine]
    if routes:  # verl's agent loop gives the last token a row of zeros
        rows = [np.pad(sample.ids, [(0, 1), (0, 0), (0, 0)]) for sample in mine]
        columns["routed_experts"] = [part.astype(np.int16) for part in rows]
    tensors = {key: jagged(parts) for key, parts in columns.items()}
    if padded:  # prompts on the left, and responses on the right
        columns["attention_mask"] = [np.ones_like(sample.tokens) for sample in mine]
        gaps = [training.WIDTH - prompt(sample) for sample in mine]
        for key, parts in columns.items():
            lefts = [0] * len(mine) if key.startswith("response") else gaps
            rows = zip(parts, lefts, strict=True)
            rows = [np.pad(p, [(left, 0)] + [(0, 0)] * (p.ndim - 1)) for p, left in rows]
            tensors[key] = jagged(rows).to_padded_tensor(0)
    tensors["loss_mask"] = tensors["response_mask"]
    tensors["uid"] = [f"prompt-{i}" for i in range(len(mine))]
    options = dict(temperature=1.0, global_batch_size=len(samples), mini_batch_size=len(samples))
    data = tensordict_utils.get_tensordict(tensors, options)
    return left_right_2_no_padding(data) if padded else data


def score(compute, data):
    """The mean negative log-probability. Stores the results in `data`, as the driver does."""
    request = data.copy()
    tensordict_utils.assign_non_tensor(request, compute_loss=False)
    found = {}
    if (output := compute(request)) is not None:
        found = {
            k: [part.clone() for part in v.unbind()] for k, v in output.exclude("metrics").items()
        }
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, (mpu.get_data_parallel_rank(), found))
    shares = {share: found for share, found in everyone if found}
    mine = shares[mpu.get_data_parallel_rank()]
    if "routed_experts" in mine:
        data["routed_experts"] = jagged(mine["routed_experts"])
    if data["response_mask"].is_nested:
        scores = response_from_nested(jagged(mine["log_probs"]), data["response_mask"])
    else:
        scores = no_padding_2_padding(jagged(mine["log_probs"]), data)
    # With every advantage 1, PPO's gradient is that of the mean negative log-probability.
    data["old_log_probs"], data["advantages"] = scores, torch.ones_like(scores)
    return -float(torch.cat([p[:-1] for s in shares.values() for p in s["log_probs"]]).mean())


def update(actor, data):
    """What the driver would log under `actor/`, on the ranks that it hears from."""
    output = actor.update_actor(data.copy())
    return None if output is None else reduce_metrics(tensordict_utils.get(output, "metrics"))
