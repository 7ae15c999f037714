"""An error on some ranks leaves the others neither waiting nor out of step."""

import time
from datetime import timedelta

from tests.support import models, ranks, training

# isort: split
import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state

import megatron_moe_ext as ext
from tests.support.models import Setup


def refused(message):
    return pytest.raises(ext.MoeExtError, match=message)


def with_a_bad_id(batch):
    return [ext.Routes(routes.expert_ids + 8) for routes in batch.routes]


@pytest.mark.parametrize(
    ("setup", "culprit", "cause"),
    [(Setup(dp=2), 1, "uses expert"), (Setup(ep=2), 0, "disk"), (Setup(pp=2, dp=2), 3, "disk")],
    ids=["bad-id", "after-the-forward", "another-stage"],
)
def test_a_step_that_fails_on_one_rank_fails_on_all(setup, culprit, cause):
    def rank():
        ext.apply_patches(training.UNCHECKED | {"balance_for": "tokens"})
        [model] = models.build(setup)
        moe, outcomes = ext.attach(model), []
        model.set_input_tensor(torch.zeros(training.WIDTH, 2, 32))
        for step in range(3):
            data = training.samples(setup, seed=step, count=4)
            [batch], fails = training.micro_batches(data, setup), (step, me()) == (1, culprit)
            routes = with_a_bad_id(batch) if fails and cause == "uses expert" else batch.routes
            try:
                with moe.step() as report, moe.replay(routes):
                    model(**batch.inputs)
                    if fails:
                        raise OSError("disk")
            except (ext.MoeExtError, OSError) as error:
                outcomes.append(cause in str(error))
            else:
                tokens = sum(len(sample.tokens) for sample in data)
                outcomes.append(report.expert_counts.sum(1).tolist() == [2 * tokens] * 3)
        return outcomes, moe.step_number

    me = dist.get_rank
    assert ranks.run(setup.world, rank, timeout=60) == [([True] * 3, 2)] * setup.world


@pytest.mark.slow
def test_an_error_is_not_held_back_by_ranks_that_are_stuck():
    """The other rank waits in Megatron's all-to-all, and leaves it at the job's timeout."""

    def rank():
        setup = Setup(ep=2)
        parallel_state.initialize_model_parallel(
            expert_model_parallel_size=2, distributed_timeout_minutes=0.15
        )
        models.tensor_parallel.model_parallel_cuda_manual_seed(0)
        ext.apply_patches()
        [model] = models.build(setup)
        moe, batch = ext.attach(model), training.micro_batches(training.samples(setup), setup)[0]
        routes = with_a_bad_id(batch) if dist.get_rank() else batch.routes
        with pytest.raises(Exception) as first, moe.step(), moe.replay(routes):
            model(**batch.inputs)
        return first.type, time.monotonic()

    (stuck, later), (culprit, sooner) = ranks.run(2, rank, timeout=60)
    assert culprit is ext.MoeExtError and issubclass(stuck, RuntimeError) and sooner < later


def test_a_fault_on_one_rank_stops_attach_and_gather_on_all():
    def rank():
        ext.apply_patches()
        [model], me = models.build(Setup(pp=2, ep=2)), dist.get_rank()
        with refused("differs between ranks"):
            ext.attach(model, spare_experts_per_rank=1 + (me == 3))
        with pytest.MonkeyPatch.context() as patch:
            if me == 3:
                patch.delattr(model.decoder.layers[0].mlp, "submodules")
            with pytest.raises((ext.MoeExtError, AttributeError), match="submodules"):
                ext.attach(model, spare_experts_per_rank=1)
        routes = training.micro_batches(training.samples(Setup()), Setup())[0].routes
        with refused("one Routes per sequence"):
            ext.attach(model).gather([] if me > 1 else routes)

    ranks.run(4, rank, timeout=60)


def test_files_that_only_one_rank_asks_for(tmp_path):
    def rank():
        setup = Setup(ep=2)
        job = {"verify_job_path": tmp_path / "job.yaml"}
        ext.apply_patches(job if dist.get_rank() else {"statistics_path": tmp_path})
        model = models.with_ddp(models.build(setup), setup)
        training.forward_backward(model, training.micro_batches(training.samples(setup), setup))

    ranks.run(2, rank, timeout=60)
    assert ext.read_statistics(tmp_path).counts.sum() == 3 * 2 * 8 * training.WIDTH
    assert (tmp_path / "job.yaml").exists()


@pytest.mark.slow
def test_a_backend_of_another_name():
    """The name tells neither the device nor that the host can use it. The timeout is the job's."""

    def rank():
        def make(store, rank, size, timeout):
            return dist.ProcessGroupGloo(store, rank, size, timeout)

        setup, me = Setup(ep=2), dist.get_rank()
        store = dist.PrefixStore("again", dist.distributed_c10d._get_default_store())
        dist.barrier()
        dist.destroy_process_group()
        dist.Backend.register_backend("like_nccl", make, devices=["cpu"])
        dist.init_process_group(
            "like_nccl", store=store, rank=me, world_size=2, timeout=timedelta(seconds=90)
        )
        parallel_state.initialize_model_parallel(
            expert_model_parallel_size=2, distributed_timeout_minutes=0.15
        )
        models.tensor_parallel.model_parallel_cuda_manual_seed(0)
        ext.apply_patches(
            training.UNCHECKED | {"spare_experts_per_rank": 1, "balance_for": "tokens"}
        )
        [model] = models.build(setup)
        moe, batch = ext.attach(model), training.micro_batches(training.samples(setup), setup)[0]
        with moe.step() as report, moe.replay(batch.routes):
            model(**batch.inputs)
        assert report.metrics()["moe/rank_imbalance"] < 1.05
        outcome = refused("uses expert") if me else pytest.raises(RuntimeError, match="Timed out")
        with outcome, moe.replay(with_a_bad_id(batch) if me else batch.routes):
            model(**batch.inputs)

    ranks.run(2, rank, timeout=60)
