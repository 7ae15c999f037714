"""The verdict on log-probs inside a step, on tokens that are sampled from seeded logits."""

from tests.support import models, ranks

# isort: split
import pytest
import torch
import torch.distributed as dist

import megatron_moe_ext as ext
from tests.support.models import Setup
from tests.unit.test_verdict import noisy, sample, top_p


def test_every_rank_gets_the_verdict_on_what_the_last_stage_compared(tmp_path):
    def rank():
        ext.apply_patches({"run_log_path": tmp_path})
        setup = Setup(pp=2, dp=2)
        [model] = models.build(setup)
        moe, share = ext.attach(model), dist.get_rank() % 2

        def step(trainer, engine, **options):
            with moe.step() as report:
                for rows in torch.arange(64).view(2, 4, 8)[share] if model.post_process else ():
                    mask = torch.ones(8, 41).index_fill(1, torch.tensor(40), 0)
                    sides = (
                        torch.nn.functional.pad(x[rows], (0, 1), value=9) for x in (trainer, engine)
                    )
                    moe.compare_logprobs(*sides, mask, names=rows.tolist(), **options)
            return report

        def causes(*sides, **options):
            return [found.cause for found in step(*sides, **options).findings]

        # A resumed run may begin with stale rollouts.
        moe.step_number, sharper = 7, sample(lambda logits: logits / 0.8)
        assert causes(*sharper) == ["temperature"]
        moe.detach()
        moe = ext.attach(model)
        with pytest.raises(ext.FindingError, match=r"Cause: temperature.* about 0\.8"):
            step(*sharper)
        trainer, engine = sample()
        metrics, wanted = step(trainer, engine).metrics(), ext.mismatch_metrics(trainer, engine)
        assert metrics["moe/k3"] == pytest.approx(wanted["k3_kl"]) and not metrics["moe/findings"]
        with pytest.raises(ext.FindingError, match="Cause: logprob_shift"):
            step(trainer.roll(1, 1), engine)
        with pytest.raises(ext.FindingError, match="Cause: temperature"):
            step(*sample(lambda logits: logits / 0.6))

        # Stale weights, also those that training has since sharpened, never stop a step.
        for size in (0.3, 1, 5):
            assert causes(*sample(noisy(size))) == ["weights"]
        assert causes(*sample(trainer=lambda logits: 1.2 * logits)) == ["temperature"]
        for p in (0.7, 0.95):
            assert causes(*sample(lambda logits, p=p: top_p(logits, p))) == ["truncation"]
        assert causes(trainer, engine, truncated=True) == ["truncation"]
        trainer[41] -= torch.rand(40) * (torch.arange(40) % 2) * 4
        assert [found.samples for found in step(trainer, engine).findings] == [["41"]]

        with moe.step() as report:
            pass
        assert "moe/k3" not in report.metrics()
        with pytest.raises(ext.MoeExtError, match="needs an open step"):
            moe.compare_logprobs(trainer, engine)
        with pytest.raises(ext.MoeExtError, match="have the shapes"), moe.step():
            moe.compare_logprobs(trainer, engine[:, 1:])

    ranks.run(4, rank)
    assert [found.cause for found in ext.read_statistics(tmp_path).findings[0]] == ["temperature"]
