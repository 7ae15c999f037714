"""Counts, statistics files and placements, from a launcher that only calls `apply_patches`."""

import json
import os
import re
from collections import Counter
from contextlib import nullcontext

from tests.support import layouts, models, oracle, ranks, training

# isort: split
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import megatron_moe_ext as ext
from megatron_moe_ext.stats.files import StatisticsWriter
from megatron_moe_ext.stats.health import replay_health
from tests.support.models import Setup


def train(setup, steps, config=None):
    """An unmodified trainer. Returns what its routers chose in each step, by layer."""
    ext.apply_patches(config)
    model, chosen = models.with_ddp(models.build(setup), setup), Counter()
    for layer in model[0].module.decoder.layers:
        if hasattr(layer.mlp, "router"):

            def note(router, _, output):
                if torch.is_grad_enabled():
                    chosen[f"{step}_{router.layer_number - 1}"] += output[1].sum(0).numpy()

            layer.mlp.router.register_forward_hook(note)
    for step in range(steps):
        batches = training.micro_batches(training.samples(setup, seed=step), setup)
        training.forward_backward(model, batches, forward_only=True)
        training.forward_backward(model, batches)
    moe = ext.attach(model)
    moe.detach()  # A test's rank ends without Python's wait for the placement's thread.
    return chosen, moe.last_report.metrics()


def test_environment_variables_write_one_file_per_ep_rank(tmp_path):
    setup = Setup(pp=2, ep=2, run=layouts.FULL)

    def rank():
        os.environ.update(EXPERT_STATISTIC_ITER_RANGE="1-9", EXPERT_STATISTIC_PATH=str(tmp_path))
        return train(setup, steps=3)[0]

    by_rank = ranks.run(4, rank)  # ranks exit without cleaning up, inside the window
    meta = json.loads((tmp_path / "meta_info.json").read_text())
    assert (meta["num_experts"], meta["num_experts_per_token"]) == (8, 2)
    assert len(list(tmp_path.glob("rank*.safetensors"))) == 2
    for ep_rank in (0, 1):
        saved = load_file(tmp_path / f"rank{ep_rank}.safetensors")
        wanted = {**by_rank[ep_rank], **by_rank[2 + ep_rank]}
        assert sorted(saved) == [f"{step}_{layer}" for step in (1, 2) for layer in (1, 2, 3)]
        for key, counts in saved.items():
            np.testing.assert_array_equal(counts, wanted[key])


def test_a_config_alone_balances_and_keeps_a_placement(tmp_path):
    path = tmp_path / "placement.json"
    (tmp_path / "plugin.yaml").write_text(
        f"spare_experts_per_rank: 1\nbalance_for: tokens\n"
        f"placement: {{num_ranks: 4, num_slots: 12, interval: 2, path: {path}}}"
    )
    results = ranks.run(4, train, Setup(ep=4), 2, tmp_path / "plugin.yaml")
    metrics = results[0][1]
    assert metrics["moe/rank_imbalance"] < metrics["moe/rank_imbalance_unbalanced"]
    assert metrics["moe/fallback_fraction"] == 1
    table = json.loads(path.read_text())["physical_to_logical_map"]
    assert np.shape(table) == (4, 12)
    for layer in (1, 2, 3):
        hottest = sum(c[f"0_{layer}"] + c[f"1_{layer}"] for c, _ in results).argmax()
        assert table[layer].count(hottest) > 1


def test_every_rank_has_the_plan_that_the_first_one_writes(tmp_path):
    sizes, path = dict(num_ranks=4, num_slots=12, interval=1), tmp_path / "placement.json"

    def rank():
        setup = Setup(pp=2, ep=2)
        ext.apply_patches({"placement": sizes | {"path": path}})
        model = models.with_ddp(models.build(setup), setup)
        moe, counts = ext.attach(model), []
        for step in range(3):
            batches = training.micro_batches(training.samples(setup, seed=step), setup)
            training.forward_backward(model, batches)
            counts.append(moe.last_report.expert_counts)
        moe.detach()
        return moe.placement_manager.placement, counts

    placements, counts = zip(*ranks.run(4, rank), strict=True)
    plain = ext.PlacementManager(layers=[1, 2, 3], num_model_layers=4, num_experts=8, **sizes)
    for step in counts[0]:
        plain.update(step)
    written = ext.Placement.load(path, num_ranks=4, layers=[1, 2, 3])
    assert {*placements, written} == {plain.placement}


def test_the_step_number_can_be_set_on_resume(tmp_path):
    def rank():
        setup = Setup()
        ext.apply_patches({"statistics_path": tmp_path, "min_agreement": 0})
        model = models.with_ddp(models.build(setup), setup)
        moe = ext.attach(model)
        moe.step_number = 40
        batches = training.micro_batches(training.samples(setup), setup)
        training.forward_backward(model, batches, training.replaying(moe))
        assert moe.step_number == 41

    ranks.run(1, rank)
    saved = load_file(tmp_path / "rank0.safetensors")
    counts = [saved[f"40_{layer}"] for layer in (1, 2, 3)]
    np.testing.assert_array_equal(counts, oracle.reference(Setup()).counts)


def test_the_log_of_a_run_that_is_stopped_and_of_its_resume(tmp_path):
    setup, log = Setup(pp=2, ep=2), tmp_path / "log"

    def launch(numbers, **config):
        ext.apply_patches({"run_log_path": log, **config})
        model = models.with_ddp(models.build(setup), setup)
        moe, reports = ext.attach(model), []
        batches = training.micro_batches(training.samples(setup), setup)
        for number, routing in numbers:
            moe.step_number = number
            training.forward_backward(model, batches, forward_only=True)
            training.forward_backward(model, batches, routing and routing(moe))
            reports.append(moe.last_report)
        return reports

    def rank():
        # The oracle's routes are not the router's, so replaying them stops the step.
        with pytest.raises(ext.FindingError, match="near chance"):
            launch([(0, None), (1, None), (2, training.replaying)])
        ext.remove_patches()
        steps = [(number, training.replaying) for number in (1, 1, 2, 2, 3)]
        window = dict(statistics_path=tmp_path, statistics_steps="1-3")
        last = launch(steps, **training.UNCHECKED, **window)[-1]
        return last.metrics(), last.layer_agreement

    metrics, by_layer = ranks.run(4, rank)[-1]
    stopped = ext.read_statistics(sorted(log.iterdir())[1])  # A finding begins a file.
    assert stopped.metrics["alarm"].tolist() == [1]
    with pytest.warns(ext.MoeExtWarning, match="from step 1 on"):
        found = ext.read_statistics(log)
    assert (found.steps, found.layers, found.ep_size) == ((0, 1, 1, 2, 2, 3), (1, 2, 3), 2)
    np.testing.assert_array_equal(found.counts[-1], oracle.reference(setup).counts)
    np.testing.assert_allclose(found.layer_agreement[[0, -1]], [[np.nan] * 3, by_layer], 1e-6)
    assert np.isnan(found.metrics["alarm"][1:]).all()
    assert {name: found.metrics[name][-1] for name in metrics} == metrics
    assert re.search(
        r"Not healthy: [\w, ]+ in 1 of 1 steps, first in step 2", replay_health(stopped).text
    )
    np.testing.assert_array_equal(ext.read_statistics(tmp_path).counts, found.counts[1:5])
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("key", ["statistics_path", "run_log_path"])
def test_an_unwritable_folder_stops_every_rank_at_attach(tmp_path, key):
    (tmp_path / "file").touch()

    def rank():
        ext.apply_patches({key: tmp_path / "file" / "below"})
        with pytest.raises(ext.MoeExtError, match="Cannot write to the folder"):
            ext.attach(models.build(Setup(pp=2)))

    ranks.run(2, rank)


def test_a_folder_that_another_job_has_taken_stops_every_rank(tmp_path):
    def rank():
        setup = Setup(pp=2)
        ext.apply_patches({"statistics_path": tmp_path})
        model = models.with_ddp(models.build(setup), setup)
        ext.attach(model)
        batches = training.micro_batches(training.samples(setup), setup)
        training.forward_backward(model, batches)
        if torch.distributed.get_rank() == 0:
            sizes = dict(layers=[0], num_model_layers=1, num_experts=2, topk=1, ep_size=1)
            StatisticsWriter(tmp_path, **sizes).write(0, np.array([[[1, 2]]]))
        with pytest.raises(ext.MoeExtError, match="Another job"):
            training.forward_backward(model, batches)

    ranks.run(2, rank)


@pytest.mark.parametrize("told_by", ["live", "padding_mask", "cu_seqlens"])
def test_padding_is_not_counted_without_replay(told_by):
    def rank(setup):
        ext.apply_patches()
        [model] = models.build(setup)
        moe = ext.attach(model)
        batch = training.micro_batches(training.samples(setup), setup)[0]
        if told_by == "padding_mask":
            lengths = torch.tensor(batch.lengths)[:, None]
            batch.inputs["padding_mask"] = batch.inputs["position_ids"] >= lengths
        if told_by == "cu_seqlens":
            real = torch.tensor([0, *batch.lengths, 0]).cumsum(0).int()
            batch.inputs["packed_seq_params"].cu_seqlens_q = real
        with moe.step() as told:  # noqa: SIM117
            with moe.live(batch.lengths) if told_by == "live" else nullcontext():
                model(**batch.inputs)
        with moe.step() as recorded, moe.record(batch.lengths):
            model(**batch.inputs)
        assert told.expert_counts.sum(1).tolist() == [2 * sum(batch.lengths)] * 3
        assert torch.equal(told.expert_counts, recorded.expert_counts)

    batching = "packed" if told_by == "cu_seqlens" else "padded"
    ranks.run(4, rank, Setup(tp=2, cp=2, etp=2, batching=batching))


def test_a_second_model_is_told_where_its_files_go(tmp_path):
    def rank():
        setup, placement = (
            Setup(),
            dict(num_ranks=2, num_slots=10, interval=1, path=tmp_path / "p.json"),
        )
        ext.apply_patches({"statistics_path": tmp_path, "placement": placement})
        actor, critic = (models.with_ddp(models.build(setup), setup) for _ in range(2))
        ext.attach(actor)
        batches = training.micro_batches(training.samples(setup), setup)
        with pytest.warns(ext.MoeExtWarning, match="so this one writes to .*model1"):
            training.forward_backward(critic, batches[:1])
        assert ext.attach(critic).placement_manager.placement
        assert {path.name for path in tmp_path.iterdir()} == {"model1", "model1.p.json"}
        training.forward_backward(actor, batches)
        assert ext.attach(actor).placement_manager.placement
        assert (tmp_path / "p.json").exists()

    ranks.run(1, rank)
    first, second = (ext.read_statistics(tmp_path / name).counts.sum() for name in (".", "model1"))
    assert first == 4 * second


def test_a_detached_model_stays_detached(tmp_path):
    def rank():
        setup = Setup()
        ext.apply_patches({"statistics_path": tmp_path})
        model = models.with_ddp(models.build(setup), setup)
        ext.attach(model).detach()
        training.forward_backward(model, training.micro_batches(training.samples(setup), setup))

    ranks.run(1, rank)
    assert not list(tmp_path.iterdir())


def test_counts_after_a_capacity_are_refused(tmp_path):
    setup = Setup(model={"moe_expert_capacity_factor": 1.0})
    with pytest.raises(pytest.fail.Exception, match="cannot run with moe_expert_capacity_factor"):
        ranks.run(1, train, setup, 1, {"statistics_path": tmp_path})
