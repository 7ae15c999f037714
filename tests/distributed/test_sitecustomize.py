"""patches/sitecustomize.py, in processes that never name the plugin."""

import os

import pytest

import megatron_moe_ext as ext
from tests.support import commands
from tests.support.data import ROOT

PATCHES = ROOT / "patches"
LAUNCHER = """
from tests.support import models, training
import torch.distributed as dist

dist.init_process_group("gloo")
setup = models.Setup(ep=2)
model = models.with_ddp(models.build(setup), setup)
for step in range(3):
    training.forward_backward(model, training.micro_batches(training.samples(setup), setup))
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_torchruns_workers_write_statistics(tmp_path):
    (tmp_path / "launcher.py").write_text(LAUNCHER)
    commands.python(
        *commands.TORCHRUN,
        "--nproc-per-node=2",
        tmp_path / "launcher.py",
        PYTHONPATH=f"{PATCHES}{os.pathsep}{ROOT}",
        EXPERT_STATISTIC_ITER_RANGE="1-5",
        EXPERT_STATISTIC_PATH=tmp_path / "statistics",
    )
    counts = ext.read_statistics(tmp_path / "statistics").counts
    assert counts.sum(axis=2).tolist() == [[8 * 16 * 2] * 3] * 2


def test_other_processes_import_nothing_and_keep_their_own_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    code = "import sys; print([m for m in sys.modules if m.startswith(('mega', 'torch', 'wrapt'))])"
    out, _ = commands.python("-c", code, PYTHONPATH=f"{PATCHES}{os.pathsep}{tmp_path}")
    assert out == "theirs\n[]\n"


@pytest.mark.slow
def test_a_bad_config_stops_the_process(tmp_path):
    code = "import megatron_moe_ext as ext; ext.cpu.enable()"
    _, err = commands.python("-c", code, PYTHONPATH=PATCHES, MOE_EXT_CONFIG="absent.yaml", code=1)
    assert "absent.yaml" in err.splitlines()[-1]
