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


def _generated(setup, temperature, spoilt):
    """On one rank: samples as an engine gives them that has these weights, or spoilt ones."""
    [model] = models.build(models.Setup(model=setup.model, change=setup.change))
    samples, torch_rng = training.samples(setup, count=8), torch.Generator().manual_seed(0)
    for weight in model.decoder.layers[-1].mlp.experts.parameters() if spoilt else ():
        weight.data *= -2
    for sample, own in zip(samples, oracle.own_routes(setup), strict=True):
        tokens = torch.from_numpy(sample.tokens)[None]
        with torch.no_grad():
            logits = model(tokens, torch.arange(tokens.shape[1])[None], None)[0, :-1] / temperature
        logits += 0.01 * torch.randn(logits.shape, generator=torch_rng)
        sample.logprobs = logits.log_softmax(1).gather(1, tokens.T[1:])[:, 0].numpy()
        sample.ids[:, setup.moe_layers] = own[:-1]
    return samples


def assert_verdicts(setup, start):
    """Under the default settings. In a rank, `start()` gives a function from samples to metrics."""
    kinds = [(1, False), (1, True), (0.6, False)]
    sound, spoilt, hot = (ranks.run(1, _generated, setup, *kind)[0] for kind in kinds)

    def rank():
        step = start()
        logged = step(sound), step(spoilt)
        with pytest.raises(ext.FindingError, match=r"Cause: temperature.* about 0\.[56]"):
            step(hot)
        return logged

    first, second = next(pair for pair in ranks.run(setup.world, rank, timeout=240) if all(pair))
    assert first["moe/findings"] == 0 and 0 < first["moe/k3"] < 2e-4
    assert first["moe/logprob_ratio"] == pytest.approx(1, abs=0.005)
    assert second["moe/findings"] == second["moe/findings/weights"] == 1
