"""The launcher on rollouts that were sampled with top-p."""

import dataclasses

from tests.distributed.test_live import MODEL, error_of, live_job, url  # noqa: F401
from tests.support import data, jobs, layouts, ranks
from tests.unit.test_sampling_mask import CAPTURE, PROMPT

# isort: split
import numpy as np
import pytest

import megatron_moe_ext as ext
from megatron_moe_ext.launcher import VLLM, Policy, logprobs
from megatron_moe_ext.launcher.settings import TrainJob
from megatron_moe_ext.settings import load_settings

ROLLOUTS = list(ext.read_rollouts(CAPTURE, prompt_token_ids=PROMPT))


def test_the_mask_removes_the_bias_of_vllms_top_p(tmp_path):
    ext.save_rollouts(tmp_path / "with", ROLLOUTS)
    bare = (dataclasses.replace(item, sampling_mask=None) for item in ROLLOUTS)
    ext.save_rollouts(tmp_path / "without", bare)
    files = tmp_path / "with", tmp_path / "without", data.rollouts_file("qwen3moe_dense0", "bf16")
    masked, unmasked, untruncated = jobs.run(
        *(jobs.replay_job("qwen3moe_dense0", "bf16", rollouts=[file]) for file in files)
    )
    assert masked["verdict"]["findings"] == []
    limit = 2 * untruncated["replay"]["k3_kl"]
    assert masked["replay"]["k3_kl"] < limit < unmasked["replay"]["k3_kl"] / 5
    [ours] = ranks.run(1, lambda: Policy(MODEL).score(ROLLOUTS).logprobs)
    theirs = np.concatenate([item.logprobs for item in ROLLOUTS])
    assert np.exp(ours - theirs).mean() == pytest.approx(1, abs=0.005)


def _step(parallel):
    """The second rollout has no mask, and shares its micro-batch with one that has."""
    rollouts = [ROLLOUTS[0], dataclasses.replace(ROLLOUTS[1], sampling_mask=None), ROLLOUTS[2]]
    policy = Policy(MODEL, parallel=parallel, lr=1e-4)
    old = policy.score(rollouts)
    return old.logprobs, policy.train(old, [1, -1, 0.5])["grad_norm"]


@pytest.fixture(scope="module")
def one_rank():
    return ranks.run(1, _step, {})[0]


@pytest.mark.parametrize("layout", layouts.quick(jobs.LAYOUTS, "tp2", "cp2-packed"))
def test_every_layout_gives_one_ranks_logprobs_and_gradient(layout, one_rank, monkeypatch):
    monkeypatch.setattr(logprobs, "_LOGITS_PER_PIECE", 256 * 7)
    parallel = jobs.train_job(parallel=jobs.LAYOUTS[layout]).parallel
    found, norm = ranks.run(parallel.ranks or parallel.min_ranks, _step, parallel)[0]
    np.testing.assert_allclose(found, one_rank[0], atol=2e-5)
    assert norm == pytest.approx(one_rank[1], rel=1e-5)


def test_the_live_loop_with_top_p(url, tmp_path):  # noqa: F811
    settings = dict(steps=2, parallel={}, plugin=ext.Config(strict=True), checkpoint_path=tmp_path)
    job = live_job(url, top_p=0.8, top_k=20, temperature=0.8, **settings)
    [steps] = jobs.run(job)
    assert [step["max_logprob_gap"] < 1e-4 < step["grad_norm"] for step in steps] == [True] * 2
    assert "top_p=0.8, and this run has 0.9" in jobs.refusal(dataclasses.replace(job, top_p=0.9))


def test_text_and_a_server_without_masks(url):  # noqa: F811
    def rank():
        policy = Policy(MODEL)
        engine = VLLM(f"{url}/tokenizer", policy, top_k=3)
        [item] = engine.generate([{"prompt": "ab"}], lambda _, ids, text: len(text), max_tokens=5)
        assert (item.token_ids[:2].tolist(), item.reward) == ([97, 98], 5)
        assert item.sampling_mask.offsets.tolist() == [0, 3, 6, 9, 12, 15]
        assert "--return-sampling-mask" in error_of(lambda: VLLM(f"{url}/no-mask", policy, top_k=3))
        assert "only with a top_k" in error_of(lambda: VLLM(url, policy, top_p=0.9))

    ranks.run(1, rank)


def test_saved_rollouts_take_no_top_p():
    with pytest.raises(ext.MoeExtError, match="bring their own masks"):
        load_settings(TrainJob, {"model": MODEL, "rollouts": "file", "top_p": 0.9})
