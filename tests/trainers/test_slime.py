"""slime's actor, or that of its fork miles, on the trainer's own Megatron."""

import importlib.util

import pytest

if not (importlib.util.find_spec("slime") or importlib.util.find_spec("miles")):
    pytest.skip("slime is not on the path: run scripts/test_trainers.sh", allow_module_level=True)

from tests.trainers import slime_on_cpu as trainer

# isort: split
import numpy as np
import torch
import torch.distributed as dist

import megatron_moe_ext as ext
from megatron_moe_ext.mcore import hosts
from megatron_moe_ext.mcore.replicas import transfer
from tests.support import layouts, models, oracle, ranks, training, verifying
from tests.support.models import Setup
from tests.trainers import checks

R2, R3 = "--use-routing-replay", "--use-rollout-routing-replay"
DYNAMIC = "--use-dynamic-batch-size --max-tokens-per-gpu 16"
NO_SCORING = {
    "slime": "--kl-coef 0",
    "miles": "--kl-coef 0 --skip-actor-forward-only --hidden-dropout 0 --attention-dropout 0",
}
FP32_COMBINE = {"moe_combine_in_fp32": True, "moe_router_dtype": "fp32"}
only_miles = pytest.mark.skipif(trainer.NAME != "miles", reason="only miles has this")


def logged(folder, step):
    found = checks.scalars(folder / "board")
    return {tag.removeprefix("train/"): values.get(step) for tag, values in found.items()}


def check_r3(setup, folder, flags="", spares=0):
    wanted = trainer.reference(setup)

    def rank():
        checks.configure(folder, spares)
        actor = trainer.actor(setup, folder, f"{R3} {flags}")
        for rollout_id in (5, 6):  # as after a resume
            trainer.train(actor, training.samples(setup), rollout_id)
        if actor.args.offload_train:
            actor.wake_up()
        loss = trainer.scored_loss(actor)
        oracle.assert_equal(wanted, loss, actor.gradients, setup)
        assert trainer.scored_loss(actor, "ref_log_probs") != pytest.approx(loss, rel=1e-4)

    ranks.run(setup.world, rank, timeout=120)
    checks.assert_metrics(logged(folder, 6), wanted, spares)
    statistics = ext.read_statistics(folder / "statistics")
    assert statistics.steps == (5, 6)
    wanted.assert_counts(statistics.counts[1])


@pytest.mark.parametrize("spares", [0, 1])
def test_r3_equals_one_rank(spares, tmp_path, capfd):
    check_r3(checks.SPLIT, tmp_path, DYNAMIC, spares)
    assert capfd.readouterr().err.count(f"{checks.ACTIVE} {trainer.NAME}. It replays the eng") == 1


@pytest.mark.parametrize(
    ("setup", "flags"),
    [
        pytest.param(Setup(tp=2, cp=2, ep=2, model=layouts.DEEPSEEK), "", id="tp2-cp2"),
        pytest.param(Setup(cp=2), "--qkv-format bshd", id="bshd", marks=only_miles),
    ],
)
def test_r3_equals_one_rank_in_other_layouts(setup, flags, tmp_path):
    check_r3(setup, tmp_path, flags)


def test_a_wrong_token_stops_every_rank(tmp_path):
    def rank():
        checks.configure(tmp_path)
        actor, samples = trainer.actor(checks.SPLIT, tmp_path, R3), training.samples(checks.SPLIT)
        checks.assert_a_wrong_token_stops(actor.model, lambda: trainer.train(actor, samples))

    ranks.run(checks.SPLIT.world, rank, timeout=120)


@pytest.mark.parametrize("scoring", [True, False])
def test_the_verdict_on_logprobs(scoring, tmp_path):
    def start():
        flags = R3 if scoring else f"{R3} {NO_SCORING[trainer.NAME]}"
        actor, numbers = trainer.actor(checks.SPLIT, tmp_path, flags), iter(range(9))

        def step(samples):
            trainer.train(actor, samples, next(numbers))
            return ext.attach(actor.model).last_report.metrics()

        return step

    checks.assert_verdicts(checks.SPLIT, start)


@only_miles
def test_top_p_with_no_remedy_is_a_finding_and_each_cell_has_its_own_files(tmp_path, monkeypatch):
    cell = trainer.actors.IndepDPInfo(1, 2, 0, 1, 0, [1])
    monkeypatch.setattr(trainer.actors.IndepDPInfo, "create_trivial", lambda: cell)
    [samples] = ranks.run(1, checks._generated, Setup(), 1, False)

    def rank():
        checks.configure(tmp_path)
        trainer.train(trainer.actor(Setup(), tmp_path, f"{R3} --rollout-top-p 0.9"), samples)

    ranks.run(1, rank, timeout=120)
    assert logged(tmp_path, 0)["moe/findings/truncation"] == 1
    assert [path.name for path in (tmp_path / "statistics").iterdir()] == ["cell1"]


def test_r2_under_the_overlap_schedule(tmp_path):
    """Scoring passes the DDP wrapper, and training the bare model."""

    def rank():
        checks.configure(tmp_path)
        actor = trainer.actor(
            Setup(ep=2, overlap=True), tmp_path, f"{R2} --overlap-moe-expert-parallel-comm"
        )
        trainer.train(actor, training.samples(Setup()))

    ranks.run(2, rank, timeout=120)
    assert logged(tmp_path, 0)["moe/agreement"] == logged(tmp_path, 0)["moe/replayed_fraction"] == 1


def test_prompts_are_told_from_generated_tokens(tmp_path):
    samples, prompts = checks.right_only_in_prompts(Setup())

    def rank():
        checks.configure(tmp_path)
        trainer.train(trainer.actor(Setup(), tmp_path, f"{R3} {DYNAMIC}"), samples, 0, prompts)

    ranks.run(1, rank, timeout=120)
    checks.assert_prompts_told_apart(logged(tmp_path, 0), samples, prompts)


@only_miles
def test_a_hash_routed_layer_keeps_its_table(tmp_path):
    """As in DeepSeek-V4. The engine's rows for that layer, the first with experts, are ignored."""
    table = (torch.arange(models.VOCABULARY)[:, None] + torch.arange(2)) % 8
    setup = Setup(
        model=dict(
            dsv4_n_hash_layers=2,
            vocab_size=models.VOCABULARY,
            moe_router_score_function="sqrtsoftplus",
            moe_router_enable_expert_bias=True,
        ),
        change=lambda chunk: chunk.decoder.layers[1].mlp.router.tid2eid.data.copy_(table),
    )
    samples = training.samples(setup, gaps=False)

    def rank():
        checks.configure(tmp_path)
        trainer.train(trainer.actor(setup, tmp_path, R3), samples)

    ranks.run(1, rank, timeout=120)
    counts = ext.read_statistics(tmp_path / "statistics").counts[0]
    tokens = np.concatenate([sample.tokens for sample in samples])
    np.testing.assert_array_equal(counts[0], np.bincount(table[tokens].flatten()))
    assert counts[1:, 7].sum() <= 2 * len(samples)  # replayed: only last tokens can use expert 7
    assert logged(tmp_path, 0)["moe/fallback_fraction"] == 0


def without_attention(chunk):
    for layer in chunk.decoder.layers:
        layer.self_attention.forward = lambda hidden, **_: (hidden, None)
        layer.self_attention.requires_grad_(False)


@pytest.mark.parametrize(
    "flags", ["", pytest.param("--qkv-format bshd --micro-batch-size 1", marks=only_miles)]
)
def test_r3_equals_one_rank_with_allgather_cp(flags, tmp_path, monkeypatch):
    """Only the trainer's sparse attention, a GPU kernel, takes this layout."""
    monkeypatch.setitem(trainer.OVERRIDES, "allgather_cp", True)
    check_r3(Setup(cp=2, change=without_attention), tmp_path, flags)


def test_balancing_outlives_the_process_groups(tmp_path, monkeypatch):
    """Offloading destroys them after each rollout. On NCCL the plugin has one of its own."""

    class AsIfNccl:
        def __getattr__(self, name):
            return (lambda group: "nccl") if name == "get_backend" else getattr(dist, name)

        def all_to_all_single(self, *tensors, group=None):
            assert dist.get_backend(group or tensors[4]) == "gloo"  # raises for a destroyed group
            return dist.all_to_all_single(*tensors, **({"group": group} if group else {}))

    for module in (hosts, transfer):
        monkeypatch.setattr(module, "dist", AsIfNccl())
    monkeypatch.setitem(trainer.OVERRIDES, "offload_train", True)
    check_r3(Setup(ep=2), tmp_path, spares=1)


@layouts.parametrize({"split": checks.SPLIT, "vpp": checks.VPP})
def test_r2_equals_the_trainers_own(setup, tmp_path):
    flags = f"{R2} --micro-batch-size 1 --global-batch-size {6 if setup.vpp > 1 else 4}"

    def rank(hook):
        checks.configure(tmp_path, spares=1)
        actor = trainer.actor(setup, tmp_path / str(hook), flags, hook)
        actor.after_scoring = lambda: checks.move_routers(actor.model)
        trainer.train(actor, training.samples(setup, count=12), rollout_id=2)
        return actor.gradients

    found, wanted = (ranks.run(setup.world, rank, hook, timeout=120) for hook in (True, False))
    for gradients, stock in zip(found, wanted, strict=True):
        training.assert_close(gradients, stock)
    steps = ext.read_statistics(tmp_path / "statistics").steps
    assert steps == ((4, 5) if setup.vpp > 1 else (6, 7, 8))
    metrics = logged(tmp_path / "True", steps[-1])
    assert metrics["moe/agreement"] < 0.2 and metrics["moe/fallback_fraction"] == 0


def test_without_replay_it_only_counts(tmp_path, capfd):
    samples = training.samples(Setup())

    def rank(hook):
        checks.configure(tmp_path)
        actor = trainer.actor(Setup(), tmp_path, "", hook)
        trainer.train(actor, samples)
        return actor.gradients

    [found], [wanted] = (ranks.run(1, rank, hook, timeout=120) for hook in (True, False))
    training.assert_close(found, wanted, tolerance=0)
    counts = ext.read_statistics(tmp_path / "statistics").counts
    assert counts.sum(2).tolist() == [[2 * sum(len(sample.tokens) for sample in samples)] * 3]
    assert "replays nothing" in capfd.readouterr().err


def test_the_critic_is_left_alone(tmp_path, capfd):
    def value_head(chunk):
        chunk.output_layer.register_forward_hook(lambda _, __, out: (out[0][..., :1], None))

    def rank():
        checks.configure(tmp_path)
        flags = f"{R3} --advantage-estimator ppo --kl-coef 0"
        critic = trainer.actor(Setup(change=value_head), tmp_path, flags, role="critic")
        trainer.train(critic, training.samples(Setup()))
        assert any(gradient.any() for gradient in critic.gradients.values())

    ranks.run(1, rank, timeout=120)
    assert checks.ACTIVE not in capfd.readouterr().err and not (tmp_path / "statistics").exists()


@pytest.mark.parametrize(
    ("flags", "named"), [(R3, R3), (f"{R2} --use-rollout-logprobs", "--use-rollout-logprobs")]
)
def test_missing_routes_name_the_flag(flags, named, tmp_path):
    def rank():
        actor = trainer.actor(Setup(), tmp_path, flags)
        samples = [
            training.Sample(item.tokens, None, logprobs=np.full(len(item.tokens) - 1, -4.0))
            for item in training.samples(Setup())
        ]
        with pytest.raises(ext.MoeExtError, match=named):
            trainer.train(actor, samples)

    ranks.run(1, rank, timeout=120)


@pytest.mark.skipif(trainer.NAME != "slime", reason="only slime has this")
def test_a_top_k_of_slimes_own_is_named(tmp_path, monkeypatch):
    for name in ("deterministic_mode", "moe_enable_deepep"):
        monkeypatch.setitem(trainer.OVERRIDES, name, True)

    def rank():
        with pytest.raises(ext.MoeExtError, match="--megatron-deepgemm-moe-forward-layers"):
            trainer.actor(Setup(), tmp_path, f"{R3} --megatron-deepgemm-moe-forward-layers 1")

    ranks.run(1, rank, timeout=120)


@pytest.mark.parametrize("more", [{}, pytest.param(FP32_COMBINE, marks=only_miles)])
def test_verify_passes_on_the_trainers_megatron(more, tmp_path):
    megatron = {"moe_token_dispatcher_type": "alltoall", "add_bias_linear": False} | layouts.FULL
    verifying.passes(2, tmp_path, {"megatron": megatron | more, "tokens": 32, "timed_steps": 0})
