"""What the tests of several trainers ask in the same way."""

import json
import os

import numpy as np
import pytest
import torch
import torch.distributed as dist
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import megatron_moe_ext as ext
from tests.support import layouts, models, oracle, ranks, training
from tests.support.models import Setup

SPLIT = Setup(pp=2, cp=2, ep=2, batching="packed", run=layouts.FULL)
# At PP=2, Megatron's exchange of shapes mixes up its two directions on gloo, with no plugin too.
VPP = Setup(pp=3, vpp=2, model=dict(num_layers=12, moe_layer_freq=[0] + [1] * 11), run=layouts.FULL)
ACTIVE = "megatron-moe-ext is active in"


def configure(folder, spares=0):
    """As a user does it, by a file and a variable. Call it inside a rank."""
    settings = dict(
        training.UNCHECKED,
        **layouts.SPEEDS,
        spare_experts_per_rank=spares,
        statistics_path=str(folder / "statistics"),
    )
    path = folder / f"{os.getpid()}.yaml"
    path.write_text(json.dumps(settings))
    os.environ["MOE_EXT_CONFIG"] = str(path)


def move_routers(chunks):
    """The policy moves on, so that its own top-k would differ from a recording."""
    for chunk in chunks:
        for name, parameter in chunk.named_parameters():
            if name.endswith("router.weight"):
                parameter.data.neg_()


def scalars(folder):
    """A TensorBoard folder's values, by tag and then by step."""
    events = EventAccumulator(str(folder)).Reload()
    tags = events.Tags()["scalars"]
    return {tag: {event.step: event.value for event in events.Scalars(tag)} for tag in tags}


def assert_metrics(logged, wanted, spares=0):
    assert logged["moe/agreement"] == pytest.approx(wanted.agreement)
    assert logged["moe/fallback_fraction"] == pytest.approx(wanted.fallback)
    assert logged["moe/proved_fraction"] == 1
    assert (logged["moe/rank_imbalance"] < logged["moe/rank_imbalance_unbalanced"]) == bool(spares)


def right_only_in_prompts(setup):
    """Samples whose prompts have the router's own routes and whose other tokens have wrong ones."""
    samples, prompts = training.samples(setup), []
    [own] = ranks.run(1, oracle.own_routes, setup)
    for sample, ids in zip(samples, own, strict=True):
        prompts.append(len(sample.tokens) // 2)
        ids[prompts[-1] :] = (ids[prompts[-1] :] + 3) % setup.settings["num_moe_experts"]
        sample.ids[:, setup.moe_layers] = ids[:-1]
    return samples, prompts


def assert_prompts_told_apart(logged, samples, prompts):
    """A boundary one token late spoils the first check, and one token early the last."""
    assert logged["moe/agreement_prompt"] == 1
    assert logged["moe/agreement_generated"] < 0.2
    share = np.sum(prompts) / sum(len(sample.ids) for sample in samples)
    whole = share + (1 - share) * logged["moe/agreement_generated"]
    assert logged["moe/agreement"] == pytest.approx(whole)


def assert_a_wrong_token_stops(chunks, run):
    """In a rank. One rank's model gets a token that the trainer's batch does not hold."""

    def spoil(module, args, kwargs):
        tokens = (args[0] if args else kwargs["input_ids"]).clone()
        tokens[0, 1] = (tokens[0, 1] + 1) % models.VOCABULARY
        return ((tokens, *args[1:]), kwargs) if args else (args, kwargs | {"input_ids": tokens})

    if dist.get_rank() == 0:
        model = next(part for part in chunks[0].modules() if hasattr(part, "decoder"))
        model.register_forward_pre_hook(spoil, with_kwargs=True)
    weights = [weight.clone() for weight in chunks[0].parameters()]
    with pytest.raises(ext.FindingError, match=r"wrong_tokens.* At position 1 of "):
        run()
    assert all(map(torch.equal, weights, chunks[0].parameters()))
