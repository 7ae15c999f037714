"""ms-swift's collator and replay helpers, and its trainers with the integration."""

import importlib.util
import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest

if importlib.util.find_spec("mcore_bridge") is None:
    pytest.skip("ms-swift is not installed: run scripts/test_trainers.sh", allow_module_level=True)

from tests.support import layouts, models, oracle, ranks, training
from tests.trainers import checks, segments, swift_on_cpu
from tests.trainers.probe import ENGINE_IDS, TOKENS, Probe

# isort: split
import torch
from megatron.core.transformer.moe.router_replay import RouterReplay, RouterReplayAction
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher
from swift import __version__
from swift.megatron import trainers, utils
from swift.megatron.trainers import rlhf_mixin
from swift.megatron.trainers.utils import prepare_batch
from swift.megatron.utils import router_replay_utils as theirs

import megatron_moe_ext as ext
from megatron_moe_ext.compat import swift as ours
from tests.support.models import Setup

ROOT = Path(__file__).parents[2]
UNRELEASED = __version__ == "4.6.0.dev0"
PLUGIN = ROOT / "megatron_moe_ext/integrations/startup/swift_plugin.py"
ON = {"moe_enable_routing_replay": True}


@pytest.mark.parametrize("batching", ["padded", "packed"])
@layouts.parametrize({"one-rank": Setup(), "tp2-cp2": Setup(tp=2, cp=2, ep=2)})
def test_the_collator_gives_each_token_its_own_route(setup, batching, tmp_path):
    setup = Setup(**vars(setup) | {"batching": batching})

    def rank():
        probe, run = Probe(setup), swift_on_cpu.pipeline(setup, tmp_path)
        for backend, recipe in [("flash", "delayed"), ("fused", "delayed"), ("flash", "mxfp8")]:
            run.args.attention_backend, run.args.fp8_recipe = backend, recipe  # for their padding
            inputs, _ = swift_on_cpu.collate(run.template, run.args, TOKENS, ENGINE_IDS)
            batch = prepare_batch(run.args, inputs)
            probe.check(batch["input_ids"], batch.get("packed_seq_params"))

    ranks.run(setup.world, rank, timeout=90)


def test_compat_has_the_same_names_and_arguments():
    def interface(owner):
        found = {}
        for name, item in inspect.getmembers(owner, callable):
            if name.startswith("_") or item.__module__ not in (ours.__name__, theirs.__name__):
                continue
            if inspect.isclass(item):
                found[name] = interface(item)
            else:
                found[name] = [
                    (p.name, p.default) for p in inspect.signature(item).parameters.values()
                ]
        return found

    assert interface(ours) == interface(theirs)
    assert sorted(ours.__all__) == sorted(interface(theirs))


@layouts.parametrize(
    {
        "pp2-cp2": Setup(pp=2, cp=2, batch_size=1, run=ON),
        "tp2-cp2-packed": Setup(tp=2, cp=2, ep=2, batching="packed", run=ON),
        "384-experts": Setup(model=layouts.MANY_EXPERTS, batch_size=1, run=ON),
    }
)
def test_compat_equals_ms_swift_where_that_is_right(setup):
    def results(helpers, chunk, batch):
        config, packed = chunk.config, batch.inputs.get("packed_seq_params")
        tokens = batch.mask.shape[1] * setup.cp
        shape = (1, tokens, config.num_layers, config.num_moe_experts)
        torch.manual_seed(0)
        whole = torch.rand(shape).argsort()[..., : config.moe_router_topk]
        local = [
            helpers.get_local_topk_idx_for_current_rank(whole, config, packed, mode)
            for mode in ("contiguous", "zigzag")
        ]
        chunk.set_input_tensor(torch.randn(tokens // setup.cp // setup.tp, 1, 32))
        RouterReplay.set_global_router_replay_action(RouterReplayAction.RECORD)
        chunk(**batch.inputs)
        recorded = helpers.get_router_replay_data(config)
        RouterReplay.set_global_router_replay_action(RouterReplayAction.REPLAY_FORWARD)
        helpers.set_router_replay_data(local[1], config)
        counts = helpers.get_local_layer_range(config), helpers.get_moe_num_layers_to_build(config)
        return local, recorded, chunk(**batch.inputs), counts

    def rank():
        [chunk] = models.build(setup)
        batch = training.micro_batches(training.samples(setup), setup)[0]
        found, wanted = (results(helpers, chunk, batch) for helpers in (ours, theirs))
        torch.testing.assert_close(found, wanted, rtol=0, atol=0)

    ranks.run(setup.world, rank, timeout=90)


def check_step(trainer, setup, wanted, steps=1):
    trainer.run(steps)
    loss = trainer.scored_loss("old_per_token_logps")
    # Before its release, 4.6.0 divided the loss by the number of micro-batches once too often.
    scale = trainer.args.num_microbatches if UNRELEASED else 1
    found = training.gradients(trainer.wrapped_models, setup)
    oracle.assert_equal(wanted, loss, {name: scale * found[name] for name in found}, setup)
    assert trainer.scored_loss("ref_per_token_logps") != pytest.approx(loss, rel=1e-4)


@layouts.parametrize({"batch-of-2": Setup(run=layouts.FULL), "pp2-cp2": Setup(pp=2, cp=2)})
def test_compat_makes_the_trainer_equal_one_rank(setup, tmp_path):
    wanted = oracle.reference(setup)

    def rank():
        vars(utils).update({name: getattr(ours, name) for name in ours.__all__})
        ours.apply_router_replay_patch()
        check_step(swift_on_cpu.trainer(setup, tmp_path, "R3"), setup, wanted)

    ranks.run(setup.world, rank, timeout=90)


def test_ms_swifts_own_helpers_depend_on_the_batch_size(tmp_path):
    """The control for the test above. The samples have no gaps, which those helpers replay."""

    def rank(batch_size):
        setup = Setup(batch_size=batch_size)
        trainer = swift_on_cpu.trainer(setup, tmp_path, "R3")
        trainer.samples = training.samples(setup, gaps=False)
        trainer._build_rollout_buffer(trainer.prompts())
        return trainer.scored_loss("old_per_token_logps")

    [single], [paired] = (ranks.run(1, rank, size, timeout=90) for size in (1, 2))
    assert paired != pytest.approx(single, rel=1e-4)


def start(setup, folder, mode, hook=True, spares=0, **options):
    checks.configure(folder, spares)
    plugins = {"external_plugins": PLUGIN} if hook else {}
    return swift_on_cpu.trainer(setup, folder, mode, **plugins | options)


def logged(folder, step):
    """ms-swift writes moe/agreement to TensorBoard as train/moe_agreement."""
    found = checks.scalars(folder / "board")
    return {tag.replace("train/moe_", "moe/"): values.get(step) for tag, values in found.items()}


def check_r3(setup, folder, spares=0):
    wanted = oracle.reference(setup)
    for rank in range(setup.world):  # the model is a checkpoint of iteration 4
        (folder / str(rank)).mkdir()
        (folder / str(rank) / "latest_checkpointed_iteration.txt").write_text("4")

    def rank():
        trainer = start(setup, folder, "R3", spares=spares, finetune=False)
        assert MoEAlltoAllTokenDispatcher._preprocess_patched  # ms-swift's own patch stays
        check_step(trainer, setup, wanted, steps=2)
        checks.assert_a_wrong_token_stops(trainer.wrapped_models, trainer.run)

    ranks.run(setup.world, rank, timeout=120)
    checks.assert_metrics(logged(folder, 6), wanted, spares)
    statistics = ext.read_statistics(folder / "statistics")
    assert statistics.steps == (5, 6)
    wanted.assert_counts(statistics.counts[1])


@pytest.mark.parametrize("spares", [0, 1])
def test_r3_equals_one_rank(spares, tmp_path, capfd):
    check_r3(checks.SPLIT, tmp_path, spares)
    assert capfd.readouterr().err.count(f"{checks.ACTIVE} ms-swift. It replays the engine's") == 1


@layouts.parametrize(
    {
        "cp2-padded": Setup(cp=2, model=layouts.DEEPSEEK, run=layouts.FULL),
        "packed-384-experts": Setup(batching="packed", model=layouts.MANY_EXPERTS),
        "dense-stage": Setup(pp=2, run={"num_layers_in_first_pipeline_stage": 1}),
        "tp2-cp2-ep2": Setup(tp=2, cp=2, ep=2, batching="packed"),
    }
)
def test_r3_equals_one_rank_in_other_layouts(setup, tmp_path):
    check_r3(setup, tmp_path)


def test_r2_equals_ms_swifts_own(tmp_path):
    setup = checks.SPLIT

    def rank(hook):
        trainer = start(setup, tmp_path / str(hook), "R2", hook, spares=1)
        trainer.after_scoring = lambda: checks.move_routers(trainer.unwrapped_models)
        trainer.run()
        return training.gradients(trainer.wrapped_models, setup)

    for hook in (True, False):
        (tmp_path / str(hook)).mkdir()
    found, wanted = (ranks.run(setup.world, rank, hook, timeout=120) for hook in (True, False))
    for gradients, stock in zip(found, wanted, strict=True):
        training.assert_close(gradients, stock)
    metrics = logged(tmp_path / "True", 1)
    assert metrics["moe/agreement"] < 0.2 and metrics["moe/fallback_fraction"] == 0


def test_the_diagnosis_knows_prompts_and_names(tmp_path):
    def rank():
        trainer = start(Setup(batching="packed"), tmp_path, "R3")
        trainer.samples, trainer.prompt = segments.samples(), segments.prompt_length
        trainer.run()
        logs = trainer._last_logged_metrics
        segments.check(logs, trainer.wrapped_models, trainer.samples, "request-0")

    ranks.run(1, rank, timeout=120)


def test_an_encoding_that_is_not_the_engines_is_named(tmp_path):
    def rank():
        trainer = start(Setup(), tmp_path, "R3")
        from swift.infer_engine import protocol
        from swift.megatron.trainers import grpo_trainer

        message = protocol.ChatMessage("assistant", "03 04")
        choice = protocol.ChatCompletionResponseChoice(0, message, "stop", token_ids=[3, 4])
        choice.routed_experts = ENGINE_IDS[0]
        reply = protocol.ChatCompletionResponse("", [choice], None, prompt_token_ids=[0, 9, 2])
        sample = swift_on_cpu.GRPOSample(messages=[{"role": "user", "content": ""}], request_id="a")
        sample.apply_rollout_output(rollout_output=protocol.RolloutOutput(response=reply))
        sample.encoded = dict(input_ids=[0, 1, 2, 3, 4], labels=[-100] * 3 + [3, 4], length=5)
        with pytest.raises(ext.MoeExtError, match=r"a: its token 1 is 1, but .* with 9"):
            grpo_trainer.collate_to_grpo_micro_batch(
                [sample], trainer.template, device="cpu", router_replay_mode="R3"
            )

    ranks.run(1, rank, timeout=120)


def test_the_verdict_on_logprobs(tmp_path):
    def begin():
        trainer = swift_on_cpu.trainer(checks.SPLIT, tmp_path, "R3", external_plugins=PLUGIN)

        def step(samples):
            trainer.samples = samples
            trainer.run_train_step(trainer.prompts(), None)
            return trainer._last_logged_metrics

        return step

    checks.assert_verdicts(checks.SPLIT, begin)


def test_evaluation_replays_and_takes_no_training_metrics(tmp_path):
    wanted = oracle.reference(Setup())

    def rank():
        trainer = start(Setup(), tmp_path, "R3", logging_steps=3)
        for _ in range(2):  # ms-swift logs the first step, but not the second
            trainer.run_train_step(trainer.prompts(), None)
        metrics = trainer.evaluate(trainer.prompts())
        # The loss is -1 only if this forward gives the probabilities of the scoring pass.
        assert metrics["loss"] == pytest.approx(-1, abs=1e-5) and "moe/agreement" not in metrics
        assert trainer.scored_loss("old_per_token_logps") == pytest.approx(wanted.loss)

    ranks.run(1, rank, timeout=120)
    assert ext.read_statistics(tmp_path / "statistics").steps == (1, 2)


def test_without_replay_it_only_counts_and_the_reference_never_replays(tmp_path, capfd):
    def rank(mode, hook):
        trainer = start(Setup(), tmp_path, mode, hook)
        if not hook:  # ms-swift alone would hand the routes to the model's forward
            trainer.samples = [training.Sample(sample.tokens, None) for sample in trainer.samples]
        trainer.run()
        gradients = training.gradients(trainer.wrapped_models, Setup())
        return gradients, trainer.scored_loss("ref_per_token_logps")

    [(wanted, own)] = ranks.run(1, rank, "disabled", False, timeout=120)
    [(found, _)] = ranks.run(1, rank, "disabled", True, timeout=120)
    training.assert_close(found, wanted, tolerance=0)
    tokens = sum(len(sample.tokens) for sample in training.samples(Setup()))
    assert ext.read_statistics(tmp_path / "statistics").counts.sum(2).tolist() == [[2 * tokens] * 3]
    assert "replays nothing" in capfd.readouterr().err
    assert ranks.run(1, rank, "R3", True, timeout=120)[0][1] == own


@pytest.mark.skipif(UNRELEASED, reason="its SFT trainer cannot run in fp32")
def test_supervised_training_is_counted(tmp_path):
    samples = training.samples(Setup())

    def rank():
        checks.configure(tmp_path)
        setup, options = Setup(batching="packed"), dict(rlhf_type="dpo", external_plugins=PLUGIN)
        args, template = swift_on_cpu.prepare(setup, tmp_path, "disabled", **options)
        template.set_mode("train")
        trainer = trainers.MegatronTrainer(args, template)
        trainer.setup_model_training()
        tokens = [sample.tokens.tolist() for sample in samples]
        rows = [dict(input_ids=ids, labels=ids, length=len(ids)) for ids in tokens]
        trainer.run_train_step((trainer.data_collator(rows[i : i + 2]) for i in (0, 2, 4, 6)), None)
        trainer.finalize_training()
        args.save_args(tmp_path)

    ranks.run(1, rank, timeout=120)
    assert "swift_plugin" not in (tmp_path / "args.json").read_text()
    assert logged(tmp_path, 1)["moe/rank_imbalance"] == 1
    tokens = sum(len(sample.tokens) for sample in samples)
    assert ext.read_statistics(tmp_path / "statistics").counts.sum(2).tolist() == [[2 * tokens] * 3]


def test_a_dense_model_is_left_alone(tmp_path, capfd):
    def rank():
        setup = Setup(model={"num_moe_experts": None, "moe_ffn_hidden_size": None})
        start(setup, tmp_path, "disabled", mlp_padding_free=True).run()

    ranks.run(1, rank, timeout=120)
    assert "the model has no experts" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("setup", "options", "message"),
    [
        (Setup(), {"mlp_padding_free": True}, "--mlp_padding_free.*--padding_free true"),
        (Setup(batching="packed"), {"padding_side": "left"}, "--padding_side left"),
        (Setup(cp=2), {"cp_partition_mode": "contiguous"}, "--cp_partition_mode contiguous"),
        (Setup(), {"rlhf_type": "dpo"}, "--router_replay_mode"),
    ],
)
def test_what_it_cannot_follow_is_named_at_the_start(setup, options, message, tmp_path):
    def rank():
        with pytest.raises(ext.MoeExtError, match=message):
            start(setup, tmp_path, "R3", **options)

    ranks.run(setup.world, rank, timeout=120)


def test_missing_routes_and_the_ray_pipeline_are_named(tmp_path):
    def rank():
        trainer = start(Setup(), tmp_path, "R3")
        trainer.samples[0].ids = trainer.samples[1].ids = None
        with pytest.raises(ext.MoeExtError, match=r"R3 needs.*enable_return_routed_experts"):
            trainer.run()
        # As the Ray pipeline makes its trainer.
        kind = type("Lifecycle", (rlhf_mixin.MegatronRLHFTrainer,), {"forward_step": None})
        with pytest.raises(ext.MoeExtError, match="Ray pipeline"):
            kind(trainer.args, trainer.template)

    ranks.run(1, rank, timeout=120)


def test_the_module_prints_the_plugins_path():
    command = [sys.executable, "-m", "megatron_moe_ext.integrations.swift"]
    assert Path(subprocess.check_output(command, text=True, cwd=ROOT).strip()) == PLUGIN


def test_moe_ext_run_loads_it():
    script = """
from tests.trainers import swift_on_cpu
from types import SimpleNamespace
swift_on_cpu.trainers.MegatronTrainer(SimpleNamespace(router_replay_mode="R2"), None)
"""
    command = [sys.executable, "-m", "megatron_moe_ext", "run", "--", sys.executable, "-c", script]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=200)
    assert "cannot follow ms-swift's --router_replay_mode" in done.stderr, done.stderr
