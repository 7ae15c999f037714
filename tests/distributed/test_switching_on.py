"""The version check, and the ways in which a model comes to be attached."""

import os
import sys
import warnings

from tests.support import commands, models, ranks, training

# isort: split
import pytest

import megatron_moe_ext as ext
from megatron_moe_ext.mcore import internals
from tests.support.data import ROOT
from tests.support.models import Setup

LAUNCHER = """
from tests.support import models, ranks, training

def rank():
    setup = models.Setup()
    model = models.with_ddp(models.build(setup), setup)
    training.forward_backward(model, training.micro_batches(training.samples(setup), setup))

ranks.run(1, rank)
"""


def test_a_version_outside_the_tested_ones_gets_a_warning(monkeypatch):
    def warned(version):
        monkeypatch.setattr(internals, "__version__", version)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            ext.apply_patches()
        ext.remove_patches()
        return any(w.category is ext.MoeExtWarning and version in str(w.message) for w in caught)

    inside, outside = ["0.16.0rc0", "0.21.9", "0.18.0+ab12cd"], ["0.15.3", "0.22.0.dev0", "1.17.0"]
    assert ranks.run(1, lambda: list(filter(warned, inside + outside))) == [outside]


def test_without_auto_attach_only_the_attached_model_is_counted(tmp_path):
    def train(name, attach=False, **options):
        ext.apply_patches({"statistics_path": tmp_path / name}, **options)
        model = models.with_ddp(models.build(Setup()), Setup())
        if attach:
            ext.attach(model)
        training.forward_backward(model, training.micro_batches(training.samples(Setup()), Setup()))

    def rank():
        train("critic", auto_attach=False)
        train("after-a-later-call")
        train("policy", attach=True)
        ext.remove_patches()
        train("afresh")

    ranks.run(1, rank)
    assert sorted(os.listdir(tmp_path)) == ["afresh", "policy"]
    assert [len(ext.read_statistics(folder).steps) for folder in tmp_path.iterdir()] == [1, 1]


def test_a_model_that_cannot_replay_is_counted_and_still_refuses_replay():
    def rank():
        ext.apply_patches()
        [model] = models.build(Setup(model={"moe_router_load_balancing_type": "sinkhorn"}))
        batch = training.micro_batches(training.samples(Setup()), Setup())[0]
        with pytest.raises(ext.MoeExtError, match="sinkhorn"):
            ext.attach(model)
        moe = ext.attach(model, replay=False)
        with moe.step() as report:
            model(**batch.inputs)
        assert report.expert_counts.sum() == 3 * 2 * batch.inputs["input_ids"].numel()
        with pytest.raises(ext.MoeExtError, match="sinkhorn"), moe.replay(batch.routes):
            model(**batch.inputs)

    ranks.run(1, rank)


def test_moe_ext_run_attaches_the_model_of_a_launcher_with_no_integration(tmp_path):
    (tmp_path / "plugin.yaml").write_text("statistics_path: statistics")
    run = ["-m", "megatron_moe_ext", "run", "--config", "plugin.yaml"]
    commands.python(*run, sys.executable, "-c", LAUNCHER, cwd=tmp_path, PYTHONPATH=ROOT)
    counts = ext.read_statistics(tmp_path / "statistics").counts
    assert counts.sum(axis=2).tolist() == [[8 * training.WIDTH * 2] * 3]
