"""The rules' arithmetic, on counts that are made up. tests/distributed has real models' counts."""

import math

import numpy as np
import pytest

from megatron_moe_ext.diagnosis.agreement import PARTS, PROOF, QUARTERS, Counts, chance, parts_of
from megatron_moe_ext.diagnosis.rules import Rules, near_chance
from megatron_moe_ext.models.shape import ModelShape

pytestmark = pytest.mark.filterwarnings("error")
DEEP = np.linspace(0.92, 0.55, 58)


def find_lows(counts, floor):
    return Rules(ModelShape(1, (0,), 2, 1), floor).lows(counts)


def step(rng, by_layer, samples=256, by_chance=0.0, change=lambda rates: None):
    """`change` edits the rates `[samples, segments, quarters, layers]`."""
    tokens = rng.integers(1, 300, (samples, 2, 1, 1))
    rates = np.tile(by_layer, (samples, 2, QUARTERS, 1)) + rng.normal(0, 0.02, (samples, 1, 1, 1))
    change(rates)
    cells = np.zeros((samples, 2, PARTS, len(by_layer), 3))
    cells[:, :, :QUARTERS, :, 0] = rng.binomial(tokens, rates.clip(0, 1))
    cells[:, :, :QUARTERS, :, 1] = tokens
    cells[..., 2] = cells[..., 0]  # as for top-1
    layers = cells.sum(axis=(0, 2)).swapaxes(0, 1)
    return Counts(layers, cells.sum(axis=3), *[np.full(len(by_layer), by_chance)] * 2)


def test_a_stop_needs_the_tokens_that_the_manual_states():
    def stops(tokens, overlap):
        samples = np.zeros((2, 2, PARTS, 3))
        samples[:, 1, 0] = [[0, tokens, overlap * tokens], [900, 900, 900]]
        layers = samples.sum(axis=(0, 2))[None]
        return near_chance(Counts(layers, samples, np.zeros(1), np.full(1, 0.25))).samples == [0]

    assert stops(21, 0.25) and not stops(20, 0.25)
    assert stops(10**6, 0.54) and not stops(10**6, 0.56)
    tests = 10_000 * (4096 * (3 + 2 * PARTS) + 16 * 16 * 256 * 3)
    assert tests * math.exp(-PROOF) < 0.002


def test_faults_stand_out_in_a_deep_model():
    def lows(where, rate):
        return find_lows(step(rng, DEEP, change=lambda rates: rates.__setitem__(where, rate)), 0.5)

    rng = np.random.default_rng(0)
    assert lows(np.s_[..., 40:], 0.3).layer == 40
    assert lows(np.s_[7], 0.0).samples == [7]
    assert lows(np.s_[7, 1, 3], 0.0).samples == [7]
    assert lows(np.s_[:, 0], 0.5).part
    assert len(lows(np.s_[:128], 0.3).samples) > 120  # one of two engines


def test_a_few_tokens_prove_nothing():
    layers = np.array([[[0, 0, 0], [n, 3, n]] for n in (3, 1, 3)])
    samples = np.zeros((1, 2, PARTS, 3))
    samples[0, 1, 0] = 7, 9, 7
    counts = Counts(layers, samples, np.zeros(3), np.zeros(3))
    assert not find_lows(counts, 0.5) and not near_chance(counts)


def test_with_few_experts_chance_is_above_the_floor():
    counts = step(np.random.default_rng(0), np.full(4, 0.53), by_chance=0.5)
    lows = find_lows(counts, 0.5)
    assert lows.layer == 0 and not lows.overall


def test_chance():
    assert chance(np.full((1, 16), 9), 4) == pytest.approx((1 / math.comb(16, 4), 1 / 4))
    assert chance(np.array([[5, 3, 2], [9, 0, 0]]), 1)[0] == pytest.approx([0.38, 0.5])


def test_parts():
    ids = np.array([0, 1, 2, 3, 4, 5, 5, 6, 7, 8, 9, 0]).reshape(-1, 1, 1)
    assert parts_of(ids, 4, np.arange(12)).tolist() == [0, 1, 2, 3, 5, 5, 9, 6, 7, 7, 8, 8]
