"""Whether an integration tells the diagnosis the prompts' lengths and the samples' names."""

import pytest

import megatron_moe_ext as ext
from tests.support import oracle, training
from tests.support.models import Setup


def prompt_length(sample):
    return len(sample.tokens) // 2


def samples():
    """In a rank. The routes are the routers' own in the prompts, and only there."""
    ext.apply_patches({"min_agreement": 0.999})
    found = training.samples(Setup())
    for sample, own in zip(found, oracle.own_routes(Setup()), strict=True):
        sample.ids[:, 1:] = own[:-1]
        generated = sample.ids[prompt_length(sample) :, 1:]
        # One expert stays, so that it looks like other weights, and the step goes on.
        for pair in (pair for row in generated for pair in row):
            pair[0] = min({0, 1, 2} - set(pair))
    return found


def check(logged, model, samples, name):
    rows = sum(len(sample.ids) for sample in samples)
    generated = rows - sum(map(prompt_length, samples))
    wrong = (1 - logged["moe/agreement"]) * rows
    assert logged["moe/agreement_prompt"] == 1, logged
    assert logged["moe/agreement_generated"] == pytest.approx(1 - wrong / generated)
    assert logged["moe/agreement_generated"] < 0.3
    assert logged["moe/agreement_worst_layer"] <= logged["moe/agreement"]
    assert logged["moe/replayed_fraction"] == 1
    findings = ext.attach(model).last_report.findings
    assert name in findings[0]["samples"]
