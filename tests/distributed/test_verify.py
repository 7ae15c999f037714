"""`moe-ext verify`, the job file that a real job writes, and naming all unsupported settings."""

import json
import time
import weakref

from tests.support import adapters, commands, layouts, models, ranks, training, verifying
from tests.support.data import ROOT

# isort: split
import numpy as np
import pytest
import torch
import torch.distributed as dist
import yaml
from click.testing import CliRunner
from megatron.core.transformer.moe.router import TopKRouter

import megatron_moe_ext as ext
from megatron_moe_ext import layout
from megatron_moe_ext.cli import main
from megatron_moe_ext.mcore.exchange import combine, splits
from megatron_moe_ext.settings import load_settings
from megatron_moe_ext.verify import checks, timing
from megatron_moe_ext.verify import model as verify_model
from megatron_moe_ext.verify.job import Job, ranks_needed
from megatron_moe_ext.verify.scaling import scale
from tests.support.models import Setup

GPU_JOBS = sorted((ROOT / "tests" / "gpu" / "jobs").glob("*.yaml"))
slow = pytest.mark.slow


def job(spares=1, **megatron):
    megatron = {"moe_token_dispatcher_type": "alltoall", "add_bias_linear": False} | megatron
    plugin = {"spare_experts_per_rank": spares}
    return {"megatron": megatron, "plugin": plugin, "tokens": 32, "timed_steps": 0}


def keep_flex():
    """On a CPU, verify swaps the flex dispatcher for alltoall. Here it has a stand-in."""

    def scaled(job, *arguments, **machine):
        plan = scale(job, *arguments, **machine)
        plan.job.megatron["moe_token_dispatcher_type"] = job.megatron["moe_token_dispatcher_type"]
        return plan

    checks.scale = scaled


def require_one_model_at_a_time():
    """At a real width, a GPU has no room for the earlier ones."""
    build, earlier = verify_model.build, []

    def checked(*arguments, **changes):
        assert all(weight() is None for weight in earlier)
        model, optimizer = build(*arguments, **changes)
        earlier.extend(map(weakref.ref, model[0].parameters()))
        return model, optimizer

    verify_model.build = checked


@pytest.mark.parametrize("world", [2, pytest.param(4, marks=slow)])
@pytest.mark.parametrize("dispatcher", ["alltoall", "allgather", "deepep"])
def test_a_sound_plugin_passes(dispatcher, world, tmp_path):
    kind = {"moe_token_dispatcher_type": "flex" if dispatcher == "deepep" else dispatcher}
    settings = layouts.FULL | layouts.OVERLAP | kind

    def before():
        keep_flex()
        require_one_model_at_a_time()

    result = verifying.passes(world, tmp_path, job(**settings), before=before)
    assert (result["setup"]["dispatcher"], result["setup"]["ep"]) == (dispatcher, world)
    assert result["tolerance"] < 1e-4


@slow
@pytest.mark.parametrize("path", GPU_JOBS, ids=lambda path: path.stem)
def test_the_gpu_jobs_pass_as_far_as_a_cpu_can_run_them(path, tmp_path):
    content = yaml.safe_load(path.read_text()) | {"tokens": 32, "timed_steps": 0}
    verifying.passes(ranks_needed(content["megatron"]), tmp_path, content, before=keep_flex)


@slow
def test_lora_on_grouped_experts(tmp_path):
    def group_experts():
        build = verify_model.GPTModel
        verify_model.GPTModel = lambda *a, **k: adapters.grouped(chunk := build(*a, **k)) or chunk

    verifying.passes(2, tmp_path, job() | {"lora_rank": 2}, before=group_experts)


@pytest.mark.parametrize("path", GPU_JOBS, ids=lambda path: path.stem)
def test_a_gpu_job_loses_nothing_on_gpus(path):
    content = load_settings(Job, path)
    assert scale(content, ranks_needed(content.megatron), gpu=True, has_te=True).changes == {}


def on_replica_traffic(change, in_backward):
    """Replicas and their gradients are all that travels as bytes."""
    send = dist.all_to_all_single

    def faulty(incoming, outgoing, *arguments, **options):
        backward = torch._C._current_graph_task_id() >= 0
        if outgoing.dtype == torch.uint8 and outgoing.numel() and backward == in_backward:
            change(outgoing.view(torch.float32))
        return send(incoming, outgoing, *arguments, **options)

    dist.all_to_all_single = faulty


def spoil_replica_weights():
    on_replica_traffic(lambda weights: weights.mul_(1.001), in_backward=False)


def lose_one_returning_gradient():
    first = iter([True])
    on_replica_traffic(lambda rows: next(first, False) and rows[0].zero_(), in_backward=True)


def cut_routes_for_the_wrong_rank():
    shard = layout.Shard
    layout.Shard = lambda **place: shard(**place | {"sp_rank": 1 - place["sp_rank"]})


def recompute_on_the_routers_own_topk():
    forward = TopKRouter.forward

    def faulty(router, hidden, *arguments, **options):
        if torch.is_grad_enabled():  # the plugin's hook is on the instance
            return TopKRouter.routing(router, router.gating(hidden))
        return forward(router, hidden, *arguments, **options)

    TopKRouter.forward = faulty


def spoil_the_backward_of_a_skipped_combine():
    backward = combine._BackwardOnly.backward
    combine._BackwardOnly.backward = staticmethod(lambda ctx, rows: backward(ctx, rows * 1.001))


def mix_up_the_known_sizes():
    """Each rank still gets as many rows as it expects, but gives them to the wrong experts."""
    splits.Traffic = lambda sent, received, stock=splits.Traffic: stock(sent, received[:, ::-1])


@pytest.mark.parametrize(
    ("fault", "settings", "check"),
    [
        (spoil_replica_weights, {}, "balancing"),
        (lose_one_returning_gradient, {}, "balancing"),
        pytest.param(lose_one_returning_gradient, {"bf16": True}, "balancing", marks=slow),
        (cut_routes_for_the_wrong_rank, {"tensor_model_parallel_size": 2}, "replay"),
        (recompute_on_the_routers_own_topk, layouts.FULL, "replay"),
        pytest.param(spoil_the_backward_of_a_skipped_combine, layouts.FULL, "replay", marks=slow),
        pytest.param(mix_up_the_known_sizes, {}, "replay", marks=slow),
    ],
)
def test_a_fault_fails_its_check(fault, settings, check, tmp_path):
    code, out, _ = verifying.run(2, tmp_path, job(**settings), before=fault)
    assert code == 1
    assert f"The check '{check}' failed." in out
    assert out.count("FAILED") == 1


@slow
def test_a_comparison_that_cannot_fail_is_a_failure(tmp_path):
    def blind():
        errors = checks._errors
        checks._errors = lambda *pair: {k: min(v, 1e-7) for k, v in errors(*pair).items()}

    code, out, _ = verifying.run(2, tmp_path, job(), before=blind)
    assert code == 1
    assert "The check 'planted fault' failed." in out


@slow
def test_a_hang_ends_with_the_name_of_its_check(tmp_path):
    def hang():
        on_replica_traffic(lambda _: time.sleep(1000), in_backward=True)

    with pytest.raises(AssertionError, match=r"exit codes \[1, "):
        verifying.run(2, tmp_path, job() | {"timeout": 20}, before=hang)
    assert "The check 'balancing' failed. It hung for 20 s." in (tmp_path / "stdout0").read_text()


def test_a_real_job_writes_a_file_that_verify_takes_with_its_load(tmp_path):
    path, log = tmp_path / "job.yaml", tmp_path / "log"
    run = layouts.FULL | {"hidden_dropout": 0.2}
    setup = Setup(
        ep=2, model=layouts.DEEP, run=run, ddp=layouts.OVERLAP, change=adapters.per_expert
    )

    def rank():
        files = {"verify_job_path": path, "run_log_path": log, "spare_experts_per_rank": 1}
        ext.apply_patches(training.UNCHECKED | files)
        model = models.with_ddp(models.build(setup), setup)
        moe, data = ext.attach(model), training.samples(setup)[:4]
        for sample in data:
            sample.ids[:, setup.moe_layers] = [0, 1]
        training.forward_backward(
            model, training.micro_batches(data, setup), training.replaying(moe)
        )
        ext.remove_patches()
        return moe.last_report.metrics()["moe/rank_imbalance_unbalanced"]

    imbalance = ranks.run(2, rank)[0]
    written, before = yaml.safe_load(path.read_text()), ext.read_statistics(log).counts
    assert (run | layouts.OVERLAP | layouts.DEEP).items() <= written["megatron"].items()
    assert (written["megatron"]["activation_func"], written["lora_rank"]) == ("silu", 2)
    written["plugin"] |= {"run_log_path": str(log), "verify_job_path": str(path)}

    small = {"tokens": 32, "timed_steps": 1, "micro_batches": 1}
    result = verifying.passes(2, tmp_path, written | small, "--run-log", log)
    assert result["not_covered"]["Not in verify's model"] == ["hidden_dropout"]
    assert result["not_covered"]["Scaled to a few layers"] == [
        "num_layers 8 -> 2",
        "moe_layer_freq",
    ]
    steps = result["timing"]["steps"]
    assert list(steps) == ["stock", "replayed", "balanced"]
    assert steps["replayed"]["imbalance"] > max(imbalance, 1.6)  # a made-up load gives about 1.25
    np.testing.assert_array_equal(ext.read_statistics(log).counts, before)
    assert yaml.safe_load(path.read_text())["megatron"]["num_layers"] == 8


def test_a_large_job_is_scaled_to_the_ranks_and_each_change_is_named():
    big = dict(num_layers=61, hidden_size=7168, num_moe_experts=256, bf16=True, fp8="e4m3")
    big |= dict(tensor_model_parallel_size=2, pipeline_model_parallel_size=4)
    big |= dict(expert_model_parallel_size=32, num_layers_in_last_pipeline_stage=13)
    for world in (1, 2, 3, 4, 6, 8, 128):
        for gpu in (False, True):
            plan = scale(Job(megatron=big), world, gpu=gpu, has_te=True)
            assert world % ranks_needed(plan.job.megatron) == 0
            named = {change.split()[0] for changes in plan.changes.values() for change in changes}
            changed = {key for key, value in big.items() if plan.job.megatron.get(key) != value}
            assert changed == named & big.keys()
            assert ({"hidden_size", "fp8"} <= changed) != gpu
    assert plan.job.megatron["expert_model_parallel_size"] == 32


@pytest.mark.parametrize(
    ("quartiles", "sent", "said"),
    [
        ([0.7, 0.9], 1, "pays: a step takes 20% less"),
        ([1.1, 1.3], 1, "does not pay: a step takes 20% more"),
        ([0.6, 1.0], 1, "no difference"),
        ([0.7, 0.9], 0, "no replica"),
    ],
)
def test_the_verdict_on_balancing(quartiles, sent, said):
    balanced = {"seconds": np.mean(quartiles), "quartiles": quartiles, "sent_mb": sent}
    assert said in timing.verdict({"seconds": 1, "quartiles": [0.95, 1.05]}, balanced)


UNSUPPORTED = {
    "moe_expert_capacity_factor": 1.0,
    "moe_router_load_balancing_type": "sinkhorn",
    "cpu_offloading": True,
}


def test_attach_names_every_unsupported_setting_of_every_rank():
    def rank():
        ext.apply_patches({"spare_experts_per_rank": 1})
        setup = Setup(ep=2)
        model = models.with_ddp(models.build(setup), setup)
        vars(model[0].config).update(list(UNSUPPORTED.items())[dist.get_rank() :: 2])
        model[0].ddp_config.use_megatron_fsdp = True
        with pytest.raises(ext.MoeExtError) as caught:
            ext.attach(model)
        return str(caught.value)

    for message in ranks.run(2, rank):
        assert [message.count(name) for name in [*UNSUPPORTED, "use_megatron_fsdp"]] == [1] * 4


@pytest.mark.parametrize(
    ("settings", "parts"),
    [
        (UNSUPPORTED | {"fp8": "hybrid"}, [*UNSUPPORTED, "fp8_recipe=delayed"]),
        ({"hiden_size": 8}, ["Did you mean 'hidden_size'?"]),
        ({"bf16": "maybe"}, ["megatron.bf16 is 'maybe'"]),
        ({"activation_func": "swish"}, ["megatron.activation_func", "'silu'"]),
        ({"recompute_granularity": "ful"}, ["Megatron itself cannot run", "ful"]),
    ],
)
def test_bad_settings_exit_2(settings, parts, tmp_path):
    code, out, err = verifying.run(1, tmp_path, job(**settings))
    assert (code, out) == (2, "")
    assert [part for part in parts if part not in err] == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("megatorn: {}", "Did you mean 'megatron'?"),
        ("plugin: {spare_experts: 1}", "Did you mean 'spare_experts_per_rank'?"),
        ("megatron: {expert_model_parallel_size: 0}", "Give a whole number from 1"),
    ],
)
def test_a_bad_file_starts_no_rank(text, message, tmp_path):
    (tmp_path / "job.yaml").write_text(text)
    result = CliRunner().invoke(main, ["verify", str(tmp_path / "job.yaml")])
    assert result.exit_code == 2
    assert message in result.output


@slow
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"batch_invariant_mode": True}, id="known-from-the-file"),
        pytest.param(layouts.FLEX | {"moe_flex_dispatcher_backend": "hybridep"}, id="at-attach"),
    ],
)
def test_a_job_that_cannot_be_balanced_and_does_not_ask_for_it(settings, tmp_path):
    code, out, _ = verifying.run(2, tmp_path, job(0, **settings), "--json", before=keep_flex)
    result = json.loads(out)
    assert (code, result["checks"][-1]["name"]) == (0, "planted fault")
    assert "No balancing" in result["not_covered"]


@slow
@pytest.mark.parametrize("start", [[], [*commands.TORCHRUN, "--nproc-per-node=2"]])
def test_the_example_passes_alone_and_under_torchrun(start):
    out, err = commands.python(*start, "-m", "megatron_moe_ext", "verify", "configs/verify.yaml")
    assert out.count("Passed.") == err.count("Checking: balancing") == 1
    assert "moe_grouped_gemm" in out.partition("Not covered:")[2]
