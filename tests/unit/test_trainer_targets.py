"""Hooks into a trainer that has changed since its integration was written."""

import importlib
import sys
import uuid

import pytest
from megatron_moe_ext.integrations.policy import MicroBatch

import megatron_moe_ext as ext
from megatron_moe_ext.integrations.trainer import Trainer

WORKER = """
class Worker:
    def train(self, batch, scale=1):
        return batch * scale
"""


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
    Trainer("Tiny", "1.2", {}).around(target)(lambda stock, scale: stock(scale=scale + 1))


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
        ("backend.worker:Worker.train", WORKER.replace("scale", "lr"), "no longer takes scale"),
    ],
    ids=["top-module", "package", "module", "class", "method", "argument"],
)
def test_a_target_that_moved_stops_the_import(package, target, source, change, tmp_path):
    (tmp_path / package / "backend" / "worker.py").write_text(source)
    hook(f"{package}.{target}")
    with pytest.raises(ext.MoeExtError, match=r"written for Tiny 1\.2") as error:
        importlib.import_module(f"{package}.backend.worker")
    assert change.format(package) in str(error.value)


def test_routes_of_the_wrong_length_name_their_sample():
    ids = [None, [[[0, 1]]] * 3]
    with pytest.raises(ext.MoeExtError, match=r"^Sequence 1 of a micro-batch: "):
        MicroBatch.of([4, 9], ids)
    with pytest.raises(ext.MoeExtError, match=r"^uid 7: "):
        MicroBatch.of([4, 9], ids, names=["uid 6", "uid 7"])
