"""Hooks into a trainer that has changed since its integration was written."""

import importlib
import sys
import uuid
from contextlib import nullcontext

from tests.support import models, ranks

# isort: split
import pytest

import megatron_moe_ext as ext
from megatron_moe_ext.integrations.session import sample
from megatron_moe_ext.integrations.trainer import Trainer
from tests.support.models import Setup

WORKER = """
class Worker:
    def train(self, batch, scale=1):
        return batch * scale
"""


@pytest.fixture(autouse=True)
def no_hook_stays_due(monkeypatch):
    monkeypatch.setattr("megatron_moe_ext.integrations.trainer._unreached", {})


@pytest.fixture
def package(tmp_path, monkeypatch):
    """The name of a small trainer that has not been imported."""
    name = f"trainer_{uuid.uuid4().hex}"
    (tmp_path / name / "backend").mkdir(parents=True)
    (tmp_path / name / "__init__.py").touch()
    (tmp_path / name / "backend" / "worker.py").write_text(WORKER)
    monkeypatch.syspath_prepend(tmp_path)
    return name


def hook(target):
    trainer = Trainer("Tiny", "1.2", {"signature.Worker.train": "self batch scale"})
    trainer.around(target)(lambda stock, scale: stock(scale=scale + 1))
    return trainer


@pytest.mark.parametrize("early", [True, False], ids=["before-its-import", "after"])
def test_a_hook_gets_and_changes_arguments_however_they_are_passed(package, early):
    module = f"{package}.backend.worker"
    if not early:
        importlib.import_module(module)
    hook(f"{module}:Worker.train")
    assert (package in sys.modules) != early
    worker = importlib.import_module(module).Worker()
    assert [worker.train(5), worker.train(5, 2), worker.train(scale=3, batch=5)] == [10, 15, 20]


@pytest.mark.parametrize(
    ("target", "source", "change"),
    [
        ("worker:Worker.train", WORKER, "the module {}.worker is gone"),
        ("engine.worker:Worker.train", WORKER, "the module {}.engine.worker is gone"),
        ("backend.actor:Worker.train", WORKER, "the module {}.backend.actor is gone"),
        ("backend.worker:Worker.train", "", "{}.backend.worker.Worker.train is gone"),
        ("backend.worker:Worker.step", WORKER, "{}.backend.worker.Worker.step is gone"),
        ("backend.worker:Worker.train", WORKER.replace("scale", "lr"), "takes (self batch lr) in"),
        ("backend.worker:Worker.train", WORKER.replace("=1", "=1, cp=0"), "batch scale cp) in"),
    ],
    ids=["top-module", "package", "module", "class", "method", "argument", "new-argument"],
)
def test_a_target_that_moved_stops_the_import(package, target, source, change, tmp_path):
    (tmp_path / package / "backend" / "worker.py").write_text(source)
    hook(f"{package}.{target}")
    with pytest.raises(ext.MoeExtError, match=r"written for Tiny 1\.2") as error:
        importlib.import_module(f"{package}.backend.worker")
    assert change.format(package) in str(error.value)


@pytest.mark.parametrize("reached", [True, False])
def test_a_hook_that_the_first_step_goes_around_stops_its_update(package, reached):
    def rank():
        setup, module = Setup(), f"{package}.backend.worker"
        hook(f"{module}:Worker.train")
        optimizer = models.adam(models.with_ddp(models.build(setup), setup), setup)
        worker = importlib.import_module(module).Worker()
        if reached:
            worker.train(1)
        with nullcontext() if reached else pytest.raises(ext.MoeExtError, match="never called"):
            optimizer.step()

    ranks.run(1, rank)


def test_routes_of_the_wrong_length_name_their_sample():
    with pytest.raises(ext.MoeExtError, match=r"^uid 7: .*3 rows for 9 tokens"):
        sample(list(range(9)), [[[0, 1]]] * 3, name="uid 7")
