"""Causes planted in real routes.

No model runs here. The trainer's routes are the engine's with some decisions changed at random,
which stands in for rounding and, at a higher rate, for other weights.
"""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

from megatron_moe_ext.diagnosis.offline import diagnose
from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.models.shape import ModelShape
from megatron_moe_ext.rollouts.readers.read import read_rollouts
from megatron_moe_ext.rollouts.routes import Routes
from tests.support.data import rollouts_file
from tests.support.replies import SHAPE, rollout_of

pytestmark = pytest.mark.filterwarnings("error")
SHAPES = {
    "qwen3moe_dense0": SHAPE,
    "glm4moe": SHAPE,
    "granite": ModelShape(24, tuple(range(24)), 32, 8),
}


class Run:
    def __init__(self, model):
        self.shape, self.rng = SHAPES[model], np.random.default_rng(0)
        self.layers = list(self.shape.moe_layers)
        self.rollouts = list(read_rollouts(rollouts_file(model, "bf16")))
        self.longest = max(range(len(self.rollouts)), key=lambda n: self.rollouts[n].prompt_length)

    def disturbed(self, ids, rate):
        """A copy in which that share of the MoE layers' cells has one other expert."""
        ids = ids.copy()
        for token, layer in np.argwhere(self.rng.random(ids.shape[:2]) < rate):
            if layer in self.layers:
                unused = sorted(set(range(self.shape.num_experts)) - set(ids[token, layer]))
                ids[token, layer, -1] = self.rng.choice(unused)
        return ids

    def findings(self, fault=None, only=None, noise=0.05):
        """`fault` makes the engine's rows from the true ones and the prompt's length."""
        engine, live = [], []
        for number, rollout in enumerate(self.rollouts):
            ids = rollout.routes.expert_ids[:-1].copy()
            live.append(Routes(self.disturbed(ids, noise)[:, self.layers, ::-1]))
            if fault and only in (None, number):
                ids = fault(ids, rollout.prompt_length)
            engine.append(replace(rollout, routes=Routes(ids, num_tokens=len(ids) + 1)))
        result = diagnose(engine, self.shape, own=live, live=live)
        return json.loads(json.dumps(result, allow_nan=False))["findings"]

    def renamed(self, ids, _, moved=None):
        for layer in self.layers:
            table = np.arange(self.shape.num_experts)
            table[:moved] = np.roll(table[:moved], 1 + layer % 3)
            ids[:, layer] = table[ids[:, layer]]
        return ids

    def stale(self, ids, prompt_length, rate=0.6):
        cached = (prompt_length - 1) // 16 * 16  # whole blocks of the prefix cache
        ids[:cached] = self.disturbed(ids[:cached], rate)
        return ids


@pytest.fixture(params=SHAPES)
def run(request):
    return Run(request.param)


@pytest.mark.parametrize("noise", [0, 0.05, 0.2])
def test_rounding_raises_no_alarm(run, noise):
    assert run.findings(noise=noise) == []


def test_rounding_raises_no_alarm_in_a_single_rollout(run):
    for rollout in list(run.rollouts):
        run.rollouts = [rollout]
        assert run.findings(noise=0.1) == []


def test_gaps_raise_no_alarm(run):
    def without_prompt(ids, prompt_length):
        ids[: prompt_length - 1] = -1
        return ids

    assert run.findings(without_prompt) == []


@pytest.mark.parametrize("shift", [1, -1, 3])
def test_shifted_rows(run, shift):
    [found] = run.findings(lambda ids, _: np.roll(ids, -shift, axis=0))
    assert (found["cause"], found["stops"]) == ("token_shift", True)
    assert re.search(
        f"{abs(shift)} tokens? {'later' if shift > 0 else 'earlier'}", found["evidence"]
    )
    assert len(found["rollouts"]) > 0.9 * len(run.rollouts)


def test_one_turn_of_one_rollout_shifted(run):
    def late_turn(ids, _):
        ids[40:] = np.roll(ids[40:], -1, axis=0)
        return ids

    [found] = run.findings(late_turn, only=run.longest)
    assert (found["cause"], found["rollouts"]) == ("token_shift", [run.longest])
    assert re.search("at positions 4[01] to", found["evidence"])


@pytest.mark.parametrize("shift", [1, -1])
def test_a_shifted_layer_axis(run, shift):
    [found] = run.findings(lambda ids, _: np.roll(ids, shift, axis=1))
    layer, row = run.layers[0], (run.layers[0] + shift) % run.shape.num_layers
    assert found["cause"] == "layer_shift"
    assert f"layer {layer} from row {row} instead of {layer}" in found["evidence"]


@pytest.mark.parametrize("moved", [None, 4])
def test_physical_ids(run, moved):
    [found] = run.findings(lambda ids, length: run.renamed(ids, length, moved))
    assert found["cause"] == "physical_ids" and "placement" in found["remedy"]


@pytest.mark.parametrize("everywhere", [True, False])
def test_a_stale_prefix(run, everywhere):
    [found] = run.findings(run.stale, only=None if everywhere else run.longest)
    assert found["cause"] == "stale_prefix" and run.longest in found["rollouts"]
    assert everywhere or len(found["rollouts"]) == 1


@pytest.mark.parametrize("everywhere", [True, False])
def test_frozen_rows(run, everywhere):
    def frozen(ids, prompt_length):
        ids[prompt_length:] = ids[prompt_length - 1]
        return ids

    [found] = run.findings(frozen, only=None if everywhere else run.longest)
    assert found["cause"] == "frozen_rows" and run.longest in found["rollouts"]
    assert everywhere or len(found["rollouts"]) == 1


def test_other_weights(run):
    [found] = run.findings(lambda ids, _: run.disturbed(ids, 0.8))
    assert (found["cause"], found["stops"]) == ("weights", False)


def test_one_bad_layer_is_named(run):
    def one_layer(ids, _):
        ids[:, 2] = run.disturbed(ids, 0.9)[:, 2]
        return ids

    [found] = run.findings(one_layer)
    assert (found["cause"], found["layer"]) == ("one_layer", 2)


def test_no_routes_at_all(run):
    [found] = run.findings(lambda ids, _: ids * 0)
    assert (found["cause"], found["stops"]) == ("missing", True)


TINY = ModelShape(3, (1, 2), 4, 2)
ENGINE = np.tile([[0, 0], [1, 2], [3, 0]], (4, 1, 1))


def test_agreement_by_layer_rollout_and_segment():
    own, gappy = ENGINE[:, 1:].copy(), ENGINE.copy()
    own[2:, 1], gappy[:3] = [1, 2], -1
    rollouts = [rollout_of(ENGINE, prompt_length=3), rollout_of(gappy, prompt_length=3)]
    live = [Routes(ENGINE[:, 1:])] * 2
    result = diagnose(rollouts, TINY, own=[Routes(own), live[0]], live=live)
    keys = ("agreement", "prompt_agreement", "generation_agreement")
    rows = [[row[key] for key in keys] for row in (result, *result["rollouts"])]
    assert rows == [[8 / 10, 5 / 6, 3 / 4], [6 / 8, 5 / 6, 1 / 2], [1, None, 1]]
    assert result["layers"] == [{"layer": 1, "agreement": 1}, {"layer": 2, "agreement": 3 / 5}]


def test_the_trainers_routes_must_be_of_these_rollouts():
    rollouts, short = [rollout_of(ENGINE)], [Routes(ENGINE[:2])]
    with pytest.raises(MoeExtError, match="one of each per rollout"):
        diagnose(rollouts, TINY, own=[], live=short)
    with pytest.raises(MoeExtError, match="has 5 tokens"):
        diagnose(rollouts, TINY, own=short, live=short)
