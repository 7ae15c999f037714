"""Mamba, gated delta net and multi-latent attention models, against the one-rank reference."""

import json

from tests.support import checks, layouts, models, oracle, ranks, training

# isort: split
import numpy as np
import pytest
from megatron.core.activations import squared_relu
from safetensors.numpy import load_file

import megatron_moe_ext as ext
from megatron_moe_ext.mcore.model import Chunk, Topology
from tests.support.layouts import FULL, since
from tests.support.models import VERSION, Setup


def stack(pattern):
    moe = [int(kind == "E") for kind in pattern]
    return dict(pattern=pattern, num_layers=len(pattern), moe_layer_freq=moe, is_hybrid_model=True)


# A bias that moved between two passes would move the router's own top-k.
SIGMOID = layouts.DEEPSEEK | {"moe_router_bias_update_rate": 0}
MAMBA = layouts.NO_POSITIONS | dict(
    mamba_num_heads=16, mamba_head_dim=4, mamba_state_dim=4, mamba_num_groups=2
)
NEMOTRON = MAMBA | SIGMOID | dict(gated_linear_unit=False, activation_func=squared_relu)
NEMOTRON_3 = NEMOTRON | stack("MEM*E-") | {"moe_latent_size": 16}
DELTA_NET = dict(
    linear_conv_kernel_dim=4,
    linear_key_head_dim=4,
    linear_value_head_dim=6,
    linear_num_key_heads=4,
    linear_num_value_heads=8,
    # A first token whose query and key are nearly orthogonal would be all rounding after the norm.
    layernorm_epsilon=0.1,
)
TWO_LAYERS = dict(num_layers=2, moe_layer_freq=[1, 1])
QWEN = (
    TWO_LAYERS
    | DELTA_NET
    | dict(
        experimental_attention_variant="gated_delta_net",
        linear_attention_freq=[1, 0],
        attention_output_gate=True,
        qk_layernorm=True,
        moe_shared_expert_intermediate_size=16,
        moe_shared_expert_gate=True,
    )
)
DEEPSEEK = (
    TWO_LAYERS
    | SIGMOID
    | dict(
        multi_latent_attention=True,
        num_query_groups=4,
        q_lora_rank=12,
        kv_lora_rank=8,
        qk_head_dim=8,
        qk_pos_emb_head_dim=4,
        v_head_dim=6,
        qk_layernorm=True,
        rope_type="yarn",
    )
)
EVERY_WAY = dict(tp=2, pp=2, cp=2, ep=2, batching="packed")
MIXED_CP = dict(linear_cp_layout="contiguous", attention_cp_layout="zigzag")


def damp(chunk):
    """Recurrences and squared activations would grow fp32's rounding to more than 1e-5."""
    for name, parameter in chunk.named_parameters():
        if name.endswith(("out_proj.weight", "linear_proj.weight", "linear_fc2.weight")):
            parameter.data /= 8
        elif name.endswith("dt_bias"):
            parameter.data -= 2  # a slow decay, so that the state reaches far


def family(model, run=FULL, **layout):
    return Setup(model=model, run=run, change=damp, batch_size=4, **layout)


FAMILIES = {
    "mamba": family(NEMOTRON_3, **EVERY_WAY),
    # Before 0.18 a Mamba stack ignores full recompute.
    "mamba-padded": family(NEMOTRON_3, layouts.SELECTIVE, cp=2, ep=2),
    "mamba-mixed-cp": family(NEMOTRON_3, MIXED_CP | FULL, **EVERY_WAY | {"pp": 1}),
    # On 0.16 a delta net has neither CP nor packing.
    "delta-net": family(QWEN, **EVERY_WAY if VERSION >= (0, 18) else dict(tp=2, pp=2, ep=2)),
    "latent-attention": family(DEEPSEEK, **EVERY_WAY),
}


def record_then_replay(setup, own_routes):
    model = models.with_ddp(models.build(setup), setup)
    moe, batches = ext.attach(model), training.micro_batches(training.samples(setup), setup)
    recorded = {batch: [] for batch in batches}

    def recording(batch, chunk):
        return training.noting(moe.record(batch.lengths), recorded[batch].append)

    loss = training.forward_backward(model, batches, recording)
    gradients = training.gradients(model, setup)
    for batch in batches:
        batch.routes = moe.gather(*recorded[batch])
    routes = [item for batch in batches for item in batch.routes]
    for found, wanted in zip(routes, own_routes, strict=True):
        np.testing.assert_array_equal(np.sort(found.expert_ids), wanted)
    assert training.forward_backward(model, batches, training.replaying(moe)) == loss
    training.assert_close(training.gradients(model, setup), gradients, tolerance=0)
    metrics = moe.last_report.metrics()
    assert (metrics["moe/agreement"], metrics["moe/fallback_fraction"]) == (1, 0)


@layouts.parametrize(FAMILIES)
@pytest.mark.slow
def test_replay_balancing_and_record_equal_one_rank(setup):
    wanted, [own_routes] = oracle.reference(setup), ranks.run(1, oracle.own_routes, setup)

    def rank():
        plain, balanced = (oracle.assert_replays(setup, wanted, spares) for spares in (0, 1))
        record_then_replay(setup, own_routes)
        return plain, balanced

    plain, balanced = ranks.run(setup.world, rank)[0]
    assert plain["moe/agreement"] < 0.2
    assert plain["moe/balancing_bytes_sent"] == 0 < balanced["moe/balancing_bytes_sent"]
    checks.assert_balanced(balanced)


@pytest.mark.parametrize(
    ("model", "engine_layers", "moe_layers"),
    [
        # Only the first stage has a Mamba layer.
        pytest.param(NEMOTRON | stack("M-ME*-*E"), 8, [3, 7], id="nemotron-h"),
        pytest.param(MAMBA | stack("M-ME*-*E"), 4, [1, 3], id="jamba"),
        pytest.param(DELTA_NET | stack("G-GE*-*E"), 4, [1, 3], id="qwen3-next", marks=since(0, 18)),
    ],
)
def test_files_and_routes_number_the_layers_as_an_engine_does(
    model, engine_layers, moe_layers, tmp_path
):
    setup, path = Setup(pp=2, model=model), tmp_path / "placement.json"
    topk, tokens = setup.settings["moe_router_topk"], np.arange(8)

    def routes(layers):
        """The experts of each layer start at its number."""
        ids = (np.arange(layers)[:, None] + np.arange(topk)) % 8
        return [ext.Routes(np.tile(ids, (len(tokens), 1, 1)), num_tokens=len(tokens))]

    def rank():
        placement = dict(num_ranks=2, num_slots=16, interval=1, path=path)
        files = dict(statistics_path=tmp_path, statistics_steps="0-1", placement=placement)
        ext.apply_patches(files | training.UNCHECKED)
        chunks = models.with_ddp(models.build(setup), setup)
        moe = ext.attach(chunks)
        batch = training.micro_batch([training.Sample(tokens, routes(8)[0].expert_ids)], setup)
        batch.routes = routes(engine_layers)
        training.forward_backward(chunks, [batch], training.replaying(moe))
        moe.detach()

    ranks.run(2, rank)
    saved = load_file(tmp_path / "rank0.safetensors")
    assert sorted(saved) == [f"0_{layer}" for layer in moe_layers]
    for layer in moe_layers:
        wanted = routes(engine_layers)[0].expert_ids[0, layer]
        assert set(np.flatnonzero(saved[f"0_{layer}"])) == set(wanted)
    assert len(json.loads(path.read_text())["physical_to_logical_map"]) == engine_layers


def test_padding_is_spread_unless_a_layer_may_have_a_loss_of_its_own():
    """Sparse attention needs Transformer Engine, so only its name is put into the model."""

    def ignores_padding(model):
        return Chunk.find(0, model, Topology.gather([model]).shape).ignores_padding

    def rank():
        [mamba], [delta_net] = (models.build(Setup(model=model)) for model in (NEMOTRON_3, QWEN))
        assert ignores_padding(mamba) and ignores_padding(delta_net)
        mamba.hybrid_layer_pattern = "MEM*E-|DE"
        delta_net.config.experimental_attention_variant = "dsa"
        assert not ignores_padding(mamba) and not ignores_padding(delta_net)

    ranks.run(1, rank)


@since(0, 21)
@pytest.mark.parametrize(
    ("model", "message"),
    [
        pytest.param({}, "linear_cp_layout unlike attention_cp_layout", id="gpt"),
        pytest.param(DELTA_NET | stack("GE*E"), "gated delta net", id="delta-net"),
    ],
)
def test_layers_that_ignore_linear_cp_layout_are_unsupported(model, message):
    def rank():
        ext.apply_patches()
        with pytest.raises(ext.MoeExtError, match=message):
            ext.attach(models.build(Setup(cp=2, model=model, run=MIXED_CP)))

    ranks.run(2, rank)
