"""ms-swift's replay helpers, driven as its trainer drives them, against the one-rank reference."""

from contextlib import contextmanager

from tests.support import layouts, models, oracle, ranks, training

# isort: split
import pytest
import torch
from megatron.core.transformer.moe.router_replay import RouterReplay
from megatron.core.transformer.moe.router_replay import RouterReplayAction as Action

import megatron_moe_ext as ext
from megatron_moe_ext.compat import swift
from tests.support.models import Setup

ON = {"moe_enable_routing_replay": True}


def collated(batch, setup):
    """`[b, S, layers, K]` before the CP slice, padded with zeros."""
    parts = [torch.tensor(routes.expert_ids) for routes in batch.routes]
    packed = batch.inputs.get("packed_seq_params")
    shape = (len(parts), training.WIDTH) if packed is None else (1, int(packed.cu_seqlens_q[-1]))
    whole = torch.zeros(*shape, *parts[0].shape[1:], dtype=torch.int16)
    for i, part in enumerate(parts):
        row, start = (i, 0) if packed is None else (0, int(packed.cu_seqlens_q[i]))
        whole[row, start : start + len(part)] = part
    return whole


def driving(local_ids, by_chunk=False):
    """ms-swift names no chunk in these calls. With `by_chunk`, each call names its own."""

    @contextmanager
    def routing(batch, chunk):
        config, stage = chunk.config, chunk.module.vp_stage if by_chunk else None
        replays = swift.RouterReplayHelper.get_micro_batch_router_list(config, stage)
        for replay in replays:
            replay.set_router_replay_action(Action.REPLAY_FORWARD)
        assert swift.RouterReplayHelper.is_replay_forward_action(config, stage) == bool(replays)
        swift.set_router_replay_data(local_ids(batch, chunk), config, stage)
        yield
        for replay in replays:
            replay.set_router_replay_action(Action.REPLAY_BACKWARD)
        assert swift.RouterReplayHelper.is_replay_backward_action(config, stage) == bool(replays)

    return routing


def start(setup):
    swift.apply_router_replay_patch()
    model = models.with_ddp(models.build(setup), setup)
    return model, training.micro_batches(training.samples(setup), setup)


def check(setup, by_chunk=False, contiguous=False):
    wanted = oracle.reference(setup)

    def local_ids(batch, chunk):
        whole, packed = collated(batch, setup), batch.inputs.get("packed_seq_params")
        if contiguous:  # Megatron's attention is zigzag, so put each rank's tokens side by side
            first, second, third, fourth = whole.chunk(4, dim=1)
            whole = torch.cat([first, fourth, second, third], dim=1)
        mode = "contiguous" if contiguous else "zigzag"
        return swift.get_local_topk_idx_for_current_rank(whole, chunk.config, packed, mode)

    def rank():
        model, batches = start(setup)
        loss = training.forward_backward(model, batches, driving(local_ids, by_chunk))
        oracle.assert_equal(wanted, loss, model, setup)
        return [len(r.replay_backward_list) for r in RouterReplay.global_router_replay_instances]

    queues = ranks.run(setup.world, rank, timeout=60)
    assert "recompute_granularity" not in setup.run or not any(map(any, queues))


@layouts.parametrize(
    {
        "batch-of-2": Setup(run=ON),
        "vpp-dense-layers": Setup(pp=2, vpp=2, model=layouts.DEEP, run=ON | layouts.FULL),
        "dense-stage": Setup(
            pp=2, run=ON | layouts.SELECTIVE | {"num_layers_in_first_pipeline_stage": 1}
        ),
        "custom-layout": Setup(
            pp=2, vpp=2, run=ON | {"pipeline_model_parallel_layout": "E|ttt|t|L"}
        ),
        "tp2-no-sp": Setup(tp=2, sp=False, etp=2, run=ON),
        "tp2-sp-cp2": Setup(tp=2, cp=2, ep=2, run=ON, moe_rows_only=True),
        "cp2-packed": Setup(cp=2, batching="packed", run=ON),
        "384-experts": Setup(model=layouts.MANY_EXPERTS, run=ON),
    }
)
def test_equals_one_rank(setup):
    check(setup)


def test_equals_one_rank_when_each_call_names_its_chunk():
    check(Setup(pp=2, vpp=2, model=layouts.DEEP, run=ON | layouts.FULL), by_chunk=True)


def test_equals_one_rank_with_contiguous_cp():
    check(Setup(cp=2, run=ON), contiguous=True)


@pytest.mark.parametrize(
    ("model", "dtype"), [({}, torch.uint8), (layouts.MANY_EXPERTS, torch.int32)]
)
def test_a_recording_replays_on_other_tokens(model, dtype):
    def rank():
        [chunk], [batch, other, *_] = start(Setup(model=model, run=ON))
        config, maps = chunk.config, []
        router = chunk.module.decoder.layers[-1].mlp.router
        router.register_forward_hook(lambda _, __, output: maps.append(output[1]))
        RouterReplay.set_global_router_replay_action(Action.RECORD)
        assert swift.RouterReplayHelper.is_r2_record_action(config)
        chunk(**other.inputs)
        chunk(**batch.inputs)
        recorded = swift.get_router_replay_data(config)
        assert recorded.dtype == dtype
        assert int(recorded.max()) >= config.num_moe_experts * 0.8
        with driving(lambda *_: recorded)(other, chunk):
            chunk(**other.inputs)
        assert torch.equal(maps[2], maps[1]) and not torch.equal(maps[2], maps[0])

    ranks.run(1, rank, timeout=60)


def test_layers_of_each_chunk():
    def rank():
        config = models.build(Setup(pp=2, vpp=2, model=layouts.DEEP, run=ON))[0].config
        numbered = torch.arange(8).view(1, 1, 8, 1).expand(1, 1, 8, 2)
        with pytest.raises(ext.MoeExtError, match="vp_rank"):
            swift.get_router_replay_data(config)
        return (
            swift.get_local_topk_idx_for_current_rank(numbered, config)[0, 0, :, 0].tolist(),
            [swift.get_local_layer_range(config, stage) for stage in (0, 1)],
            swift.get_local_layer_range(config, 1, only_moe_layer=False),
            [swift.get_moe_num_layers_to_build(config, 0, pp_rank) for pp_rank in (0, 1)],
        )

    assert ranks.run(2, rank, timeout=60) == [
        ([1, 4, 5], [(0, 1), (1, 2)], (2, 2), [1, 1]),
        ([2, 6, 7], [(0, 1), (1, 2)], (2, 2), [1, 1]),
    ]


def test_bad_input_is_named():
    def rank():
        [chunk], [batch, *_] = start(Setup(run=ON))
        config, ids = chunk.config, torch.arange(2).expand(2, training.WIDTH, 3, 2)
        cut, give = swift.get_local_topk_idx_for_current_rank, swift.set_router_replay_data
        for message, call in [
            ("Pass a tensor of shape", lambda: cut(ids[0], config)),
            ("Pass a tensor of shape", lambda: give(None, config)),
            ("has 2 layers", lambda: cut(ids[:, :, :2], config)),
            ("has 2 layers", lambda: give(ids[:, :, :2], config)),
            ("cp_partition_mode", lambda: cut(ids, config, None, "striped")),
            ("holds expert 8", lambda: give(ids + 7, config)),
            ("no VPP chunk 1", lambda: give(ids, config, 1)),
            ("recorded nothing", lambda: swift.get_router_replay_data(config)),
        ]:
            with pytest.raises(ext.MoeExtError, match=message):
                call()
        too_few = driving(lambda *_: ids[:1])(batch, chunk)
        with pytest.raises(ext.MoeExtError, match="32 tokens, but routes for 16"), too_few:
            chunk(**batch.inputs)
        for setting, value, message in [
            ("num_moe_experts", 384, "does not hold the ids of 384"),
            ("moe_router_fusion", True, "moe_router_fusion"),
            ("moe_expert_capacity_factor", 1.0, "moe_expert_capacity_factor"),
            ("moe_layer_freq", 1, "not those of the layers"),
        ]:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(config, setting, value)
                with pytest.raises(ext.MoeExtError, match=message):
                    give(ids.to(torch.uint8), config)

    ranks.run(1, rank, timeout=60)


def test_megatrons_own_call_replaces_an_unused_target():
    def rank():
        [chunk], [batch, *_] = start(Setup(run=ON))
        swift.set_router_replay_data(torch.arange(2).expand(1, 32, 3, 2), chunk.config)
        RouterReplay.set_replay_data([torch.tensor([4, 5]).expand(32, 2)] * 3)
        RouterReplay.set_global_router_replay_action(Action.REPLAY_FORWARD)
        chunk(**batch.inputs)
        [queued] = RouterReplay.global_router_replay_instances[0].replay_backward_list
        assert queued.unique().tolist() == [4, 5]

    ranks.run(1, rank, timeout=60)
