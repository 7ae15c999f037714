"""verl's packing functions, and its workers with the integration."""

import contextlib
import functools
import importlib.util
import inspect
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest

if importlib.util.find_spec("verl") is None:
    pytest.skip("verl is not installed: run scripts/test_trainers.sh", allow_module_level=True)

from tests.support import layouts, oracle, ranks, training
from tests.trainers import checks, segments
from tests.trainers import verl_on_cpu as trainer
from tests.trainers.probe import ENGINE_IDS, TOKENS, Probe
from tests.trainers.verl_on_cpu import jagged

# isort: split
import torch
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher
from verl.models.mcore import util
from verl.utils import tensordict_utils
from verl.workers.utils.losses import value_loss

import megatron_moe_ext as ext
from tests.support.models import Setup

ROOT = Path(__file__).parents[2]
OPTION = "VERL_USE_EXTERNAL_MODULES"


@layouts.parametrize({"one-rank": Setup(), "tp2-cp2": Setup(tp=2, cp=2, ep=2)})
def test_packing_functions_give_each_token_its_own_route(setup):
    def rank():
        probe, tokens = Probe(setup), jagged(TOKENS)
        for options in [{}, {"use_fp8_padding": True}, {"pad_to_length_bucket": 64}]:
            probe.check(*util.preprocess_thd_engine(tokens, **options)[:2])
        probe.check(*util.preprocess_thd_engine(tokens, min_local_rows=64)[:2])
        for options in [{}, {"use_fp8_padding": True}, {"forced_max_seqlen": 21}]:
            probe.check(util.preprocess_bshd_engine(tokens, **options)[0])

        dense, routed = torch.zeros(4, 20).long(), torch.zeros(4, 20, 4, 2).long()
        for i, left in enumerate([5, 0, 7, 3]):
            dense[i, left : left + len(TOKENS[i])] = TOKENS[i]
            routed[i, left : left + len(ENGINE_IDS[i])] = ENGINE_IDS[i]
        routes = [ext.Routes(ids[real]) for ids, real in zip(routed, dense > 0, strict=True)]
        probe.check(*util.preprocess_packed_seqs(dense, dense > 0), routes)

    ranks.run(setup.world, rank, timeout=90)


def test_contiguous_packing_gives_each_token_its_own_route():
    def rank():
        probe = Probe(Setup(tp=2, cp=2, ep=2))
        # verl insists on a field that no release of Megatron declares yet.
        util._PACKED_SEQ_PARAMS_HAS_CP_PARTITION_MODE = True
        util.PackedSeqParams = SimpleNamespace
        tokens, fields, _ = util.preprocess_thd_engine(jagged(TOKENS), cp_layout="contiguous")
        mode = vars(fields).pop("cp_partition_mode")
        packed = training.PackedSeqParams(**vars(fields))
        packed.cp_partition_mode = mode
        probe.check(tokens, packed)

    ranks.run(4, rank, timeout=90)


@pytest.mark.parametrize(
    ("launcher", "value"),
    [
        ([], "megatron_moe_ext.integrations.verl"),
        ([sys.executable, "-m", "megatron_moe_ext", "run", "--"], ""),
    ],
    ids=["option", "moe-ext-run"],
)
def test_a_fresh_process_loads_it(launcher, value):
    script = """
import megatron_moe_ext
megatron_moe_ext.cpu.enable()
from types import SimpleNamespace
from verl.workers.engine import MegatronEngine
MegatronEngine(None, SimpleNamespace(dynamic_context_parallel=True), None, None)
"""
    path = os.pathsep.join(sys.path)
    env = os.environ | {OPTION: value, "PYTHONPATH": path}
    command = [*launcher, sys.executable, "-c", script]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=200)
    assert "cannot follow verl's dynamic_context_parallel" in done.stderr, done.stderr


def start(setup, folder, mode, flags="", hook=True, spares=0, role="actor"):
    checks.configure(folder, spares)
    if hook:
        trainer.load_integration()
    return trainer.worker(setup, folder, mode, flags, role)


def check_r3(setup, folder, flags="", spares=0, padded=False):
    wanted = oracle.reference(setup)

    def rank():
        actor = start(setup, folder, "R3", flags, spares=spares)
        assert MoEAlltoAllTokenDispatcher._preprocess_patched  # verl's own patches stay
        engine = actor.actor.engine
        engine.checkpoint_mananager.load_checkpoint = lambda **_: None  # it needs the bridge
        actor.load_checkpoint("global_step_1/run/global_step_4/actor")
        data = trainer.batch(training.samples(setup), padded=padded)
        for _ in range(2):
            loss = trainer.score(actor.compute_log_prob, data)
            logged = trainer.update(actor, data)
        oracle.assert_equal(wanted, loss, engine.gradients, setup)
        checks.assert_a_wrong_token_stops(engine.module, lambda: trainer.update(actor, data))
        return logged

    for logged in filter(None, results := ranks.run(setup.world, rank, timeout=120)):
        checks.assert_metrics(logged, wanted, spares)
    assert any(results)
    statistics = ext.read_statistics(folder / "statistics")
    assert statistics.steps == (5, 6)
    wanted.assert_counts(statistics.counts[1])


@pytest.mark.parametrize("spares", [0, 1])
def test_r3_equals_one_rank(spares, tmp_path, capfd):
    check_r3(checks.SPLIT, tmp_path, spares=spares)
    assert capfd.readouterr().err.count(f"{checks.ACTIVE} verl. It replays the engine's") == 1


# Ray listens on every interface and leaves daemons, so it gets a network and processes of its own.
ALONE = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
ALONE += ["sh", "-c", 'ip link set lo up && "$@"', "sh"]


@pytest.mark.parametrize("way", ["inherited", "option", "pythonpath"])
def test_rays_workers_replay_and_balance(way, tmp_path, monkeypatch):
    """The last two ways use only the job's runtime environment."""
    if not shutil.which("unshare") or subprocess.run([*ALONE, "true"]).returncode:
        pytest.skip("needs Linux namespaces")
    setup, run = Setup(ep=2), [sys.executable, "-m", "megatron_moe_ext", "run", "--"]
    wanted = oracle.reference(setup)
    (tmp_path / "reference").write_bytes(pickle.dumps((setup, wanted)))
    usual = dict(PYTHONPATH=str(ROOT), GLOO_SOCKET_IFNAME="lo", RAY_USAGE_STATS_ENABLED="0")
    for name, value in (usual | {"MOE_EXT_CONFIG": ""}).items():
        monkeypatch.setenv(name, value)
    checks.configure(tmp_path, spares=1)
    variables = {} if way == "inherited" else {"MOE_EXT_CONFIG": os.environ.pop("MOE_EXT_CONFIG")}
    if way == "option":
        variables[OPTION] = "megatron_moe_ext.integrations.verl"
    if way == "pythonpath":
        path = subprocess.check_output([*run, "printenv", "PYTHONPATH"], text=True)
        variables["PYTHONPATH"] = path.strip()

    driver = [sys.executable, "-m", "tests.trainers.verl_on_ray", tmp_path, json.dumps(variables)]
    command = [*ALONE, *([] if variables else run), *driver]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=400, start_new_session=True
    )
    assert done.returncode == 0, done.stderr
    assert f"{checks.ACTIVE} verl. It replays the engine's" in done.stderr
    checks.assert_metrics(json.loads((tmp_path / "logged").read_text()), wanted, spares=1)
    counts = ext.read_statistics(tmp_path / "statistics").counts
    wanted.assert_counts(*counts)


FIXED = (
    "actor.use_dynamic_bsz=False actor.ppo_micro_batch_size_per_gpu=2 "
    "rollout.log_prob_micro_batch_size_per_gpu=4"
)
BUCKETS = "actor.megatron.pad_to_length=True actor.megatron.pad_to_length_bucket=64"


@pytest.mark.parametrize(
    ("setup", "flags", "padded"),
    [
        pytest.param(checks.VPP, "", False, id="vpp"),
        pytest.param(Setup(tp=2, cp=2, ep=2, model=layouts.DEEPSEEK), BUCKETS, False, id="tp2-cp2"),
        pytest.param(Setup(cp=2), f"{FIXED} model.use_remove_padding=False", False, id="bshd"),
        pytest.param(Setup(ep=2, run={"moe_router_fusion": True}), "", True, id="older-driver"),
    ],
)
def test_r3_equals_one_rank_in_other_layouts(setup, flags, padded, tmp_path):
    check_r3(setup, tmp_path, flags, padded=padded)


@layouts.parametrize({"split": checks.SPLIT, "vpp": checks.VPP})
def test_r2_equals_verls_own(setup, tmp_path):
    def rank(hook):
        actor = start(setup, tmp_path, "R2", hook=hook, spares=1)
        data = trainer.batch(training.samples(setup), routes=False)
        trainer.score(actor.compute_log_prob, data)
        checks.move_routers(actor.actor.engine.module)
        logged = trainer.update(actor, data)
        routes = [part.tolist() for part in data["routed_experts"].unbind()]
        return routes, actor.actor.engine.gradients, logged

    found, wanted = (ranks.run(setup.world, rank, hook, timeout=120) for hook in (True, False))
    for (routes, gradients, _), (stock_routes, stock, _) in zip(found, wanted, strict=True):
        assert routes == stock_routes
        training.assert_close(gradients, stock)
    logged = next(logged for *_, logged in found if logged)
    assert logged["moe/agreement"] < 0.2 and logged["moe/fallback_fraction"] == 0


@pytest.mark.parametrize("padded", [False, True])
def test_the_diagnosis_knows_prompts_and_names(padded, tmp_path):
    def rank():
        actor, samples = start(Setup(), tmp_path, "R3"), segments.samples()
        data = trainer.batch(samples, prompt=segments.prompt_length, padded=padded)
        trainer.score(actor.compute_log_prob, data)
        segments.check(trainer.update(actor, data), actor.actor.engine.module, samples, "prompt-0")

    ranks.run(1, rank, timeout=120)


def test_by_default_a_tools_closing_message_and_an_aborted_sample_need_no_routes(tmp_path):
    samples = training.samples(Setup())
    for sample, own in zip(samples, *ranks.run(1, oracle.own_routes, Setup()), strict=True):
        sample.ids[:, 1:] = own[:-1]
        sample.ids[len(sample.tokens) // 2 :] = 0
    samples[0].ids[:] = 0

    def rank():
        trainer.load_integration()
        actor, data = trainer.worker(Setup(), tmp_path, "R3", "", "actor"), trainer.batch(samples)
        with pytest.raises(ext.FindingError, match=r"Cause: missing. Seen in prompt-"):
            trainer.score(actor.compute_log_prob, data)
        for mask, sample in zip(data["response_mask"].unbind(), samples, strict=True):
            mask[len(sample.tokens) // 2 * sample.ids.any() :] = 0
        trainer.score(actor.compute_log_prob, data)
        assert trainer.update(actor, data)["moe/findings"] == 0

    ranks.run(1, rank, timeout=120)


@pytest.mark.parametrize("bypass", [False, True])
def test_the_verdict_on_logprobs(bypass, tmp_path):
    def start():
        trainer.load_integration()
        actor = trainer.worker(checks.SPLIT, tmp_path, "R3", "", "actor")

        def step(samples):
            trainer.score(actor.compute_log_prob, data := trainer.batch(samples))
            if bypass:
                data["old_log_probs"] = data["rollout_log_probs"]
            return trainer.update(actor, data)

        return step

    checks.assert_verdicts(checks.SPLIT, start)


def test_top_p_is_a_finding_and_later_mini_batches_are_not_judged_in_bypass_mode(tmp_path):
    [samples] = ranks.run(1, checks._generated, Setup(), 1, False)

    def rank():
        actor, data = start(Setup(), tmp_path, "R3", "rollout.top_p=0.9"), trainer.batch(samples)
        trainer.score(actor.compute_log_prob, data)
        data["old_log_probs"] = data["rollout_log_probs"]
        tensordict_utils.assign_non_tensor(data, mini_batch_size=len(samples) // 2)
        return trainer.update(actor, data)

    [metrics] = ranks.run(1, rank, timeout=120)
    assert metrics["moe/findings/truncation"] == 0.5  # of the two updates


def test_without_replay_it_only_counts(tmp_path, capfd):
    samples = training.samples(Setup())

    def rank(hook):
        actor = start(Setup(), tmp_path, "disabled", hook=hook)
        data = trainer.batch(samples)
        trainer.score(actor.compute_log_prob, data)
        tensordict_utils.assign_non_tensor(data, mini_batch_size=4)  # two updates in one step
        trainer.update(actor, data)
        return actor.actor.engine.gradients

    [found], [wanted] = (ranks.run(1, rank, hook, timeout=120) for hook in (True, False))
    training.assert_close(found, wanted, tolerance=0)
    statistics = ext.read_statistics(tmp_path / "statistics")
    assert statistics.steps == (1, 1)
    assert statistics.counts.sum((0, 2)).tolist() == [2 * sum(len(s.tokens) for s in samples)] * 3
    assert "replays nothing" in capfd.readouterr().err


def test_the_reference_model_keeps_its_own_routes(tmp_path):
    """With LoRA, it is the actor without its adapter."""

    def rank(hook):
        mode = "R3" if hook else "disabled"
        actor, ref = (start(Setup(), tmp_path, mode, "", hook, role=r) for r in ("actor", "ref"))
        data = trainer.batch(training.samples(Setup()))
        losses = [trainer.score(ref.compute_ref_log_prob, data)]
        actor.actor.engine.peft_cls = SimpleNamespace(disable_adapter=contextlib.nullcontext)
        for without in (False, True, False):
            tensordict_utils.assign_non_tensor(data, no_lora_adapter=without)
            losses.append(trainer.score(actor.compute_log_prob, data))
        return losses

    [found], [[own, *_]] = (ranks.run(1, rank, hook, timeout=120) for hook in (True, False))
    replayed = oracle.reference(Setup()).loss
    assert own != pytest.approx(replayed, rel=1e-4)
    assert found == pytest.approx([own, replayed, own, replayed])


def test_the_critic_is_left_alone(tmp_path, capfd):
    def value_head(chunk):
        chunk.output_layer.register_forward_hook(lambda _, __, out: (out[0][..., :1], None))

    def rank():
        critic = start(Setup(change=value_head), tmp_path, "R3", role="critic")
        config = SimpleNamespace(
            cliprange_value=9, loss_agg_mode="token-mean", loss_scale_factor=None
        )
        critic.set_loss_fn(functools.partial(value_loss, config=config))
        data = trainer.batch(training.samples(Setup()))
        data["values"] = data["returns"] = data["response_mask"].float()
        tensordict_utils.assign_non_tensor(data, use_dynamic_bsz=True, max_token_len_per_gpu=24)
        critic.train_mini_batch(data)
        assert any(gradient.any() for gradient in critic.engine.gradients.values())

    ranks.run(1, rank, timeout=120)
    assert checks.ACTIVE not in capfd.readouterr().err and not (tmp_path / "statistics").exists()


@pytest.mark.parametrize(
    ("mode", "call", "flag"),
    [
        ("R3", "compute_log_prob", "enable_rollout_routing_replay"),
        ("R2", "update_actor", "bypass_mode"),
    ],
)
def test_missing_routes_name_the_flag(mode, call, flag, tmp_path):
    def rank():
        actor = start(Setup(), tmp_path, mode)
        with pytest.raises(ext.MoeExtError, match=flag):
            getattr(actor, call)(trainer.batch(training.samples(Setup()), routes=False))

    ranks.run(1, rank, timeout=120)


@pytest.mark.parametrize("mode, replayed", [("R2", 1), ("disabled", 0)])
def test_the_engines_routes_never_change_the_chosen_mode(mode, replayed, tmp_path):
    def rank():
        actor = start(Setup(), tmp_path, mode)
        data = trainer.batch(training.samples(Setup()))
        with pytest.warns(ext.MoeExtWarning, match="R3 is off, so they are not replayed"):
            trainer.score(actor.compute_log_prob, data)
            logged = trainer.update(actor, data)
        assert logged["moe/replayed_fraction"] == logged.get("moe/agreement", 0) == replayed

    ranks.run(1, rank, timeout=120)


def apply_the_manuals_diff():
    from verl.workers.engine.megatron import transformer_impl

    engine, page = transformer_impl.MegatronEngineWithLMHead, ROOT / "docs/guide/verl.md"
    sources = {}
    for name, hunk in re.findall(r"^@@ (\w+)\n((?:[ +-].*\n)+)", page.read_text(), re.M):
        old, new = (re.sub(rf"^[{sign}].*\n|^.", "", hunk, flags=re.M) for sign in "+-")
        source = sources.get(name) or textwrap.dedent(inspect.getsource(getattr(engine, name)))
        assert source.count(old) == 1
        sources[name] = source.replace(old, new)
    for name, source in sources.items():
        exec(source, vars(transformer_impl), defined := {})
        setattr(engine, name, defined[name])


def test_the_manuals_lines_give_verl_the_sampling_mask(tmp_path):
    setup = Setup(tp=2, cp=2, ep=2)

    def rank():
        apply_the_manuals_diff()
        actor, data = start(setup, tmp_path, "R3"), trainer.batch(training.samples(setup))
        responses = [part.tolist() for part in data["responses"].unbind()]
        found = []
        for kept in (lambda token: None, lambda token: [token] if token % 2 else None):
            sets = [list(map(kept, tokens)) for tokens in responses]
            tensordict_utils.assign_non_tensor_stack(data, "sampling_mask", sets)
            found.append((trainer.score(actor.compute_log_prob, data), data["old_log_probs"]))
        assert found[0][0] == pytest.approx(oracle_loss, rel=1e-5)
        certain = data["responses"].values() % 2 == 1  # they are alone in their sets
        wanted = found[0][1].values().masked_fill(certain, 0)
        torch.testing.assert_close(found[1][1].values(), wanted)

    oracle_loss = oracle.reference(setup).loss
    ranks.run(setup.world, rank, timeout=120)
