"""Megatron-LM's unmodified `pretrain_gpt.py` under `moe-ext run`, against the same without it."""

import json
import os
import struct
import sys
from pathlib import Path

import pytest

if "MEGATRON_LM" not in os.environ:
    pytest.skip("MEGATRON_LM is not set: run scripts/test_trainers.sh", allow_module_level=True)

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

import megatron_moe_ext as ext
from tests.support import commands
from tests.support.data import ROOT

SCRIPT = Path(os.environ["MEGATRON_LM"]).resolve() / "pretrain_gpt.py"
LAYERS, TOPK, BATCH, WIDTH = 2, 2, 8, 32
FLAGS = f"""--num-layers {LAYERS} --hidden-size 32 --num-attention-heads 4 --ffn-hidden-size 64
    --swiglu --normalization RMSNorm --disable-bias-linear --position-embedding-type rope
    --untie-embeddings-and-output-weights --attention-dropout 0 --hidden-dropout 0
    --num-experts 8 --moe-router-topk {TOPK} --moe-token-dispatcher-type alltoall
    --moe-aux-loss-coeff 0.01 --expert-model-parallel-size 2 --pipeline-model-parallel-size 2
    --recompute-granularity full --recompute-method uniform --recompute-num-layers 1
    --seq-length {WIDTH} --max-position-embeddings {WIDTH} --global-batch-size {BATCH}
    --micro-batch-size 4 --train-iters 6 --lr 0.01 --init-method-std 0.2 --eval-interval 2
    --eval-iters 1 --mock-data --tokenizer-type NullTokenizer --vocab-size 127 --num-workers 0
    --log-interval 1 --distributed-backend gloo --distributed-timeout-minutes 2
    --transformer-impl local --no-gradient-accumulation-fusion --no-masked-softmax-fusion
    --no-rope-fusion --no-persist-layer-norm --no-one-logger"""
CONFIG = """
spare_experts_per_rank: 1
near_link_mb_s: 2000
expert_gflops: 1
statistics_path: statistics
placement: {num_ranks: 2, num_slots: 10, interval: 3, path: placement.json}
"""


def pretrain(folder, *flags, plugin):
    """Its stderr."""
    launch = [*commands.TORCHRUN, "--nproc-per-node=4", SCRIPT, *FLAGS.split(), *flags]
    if plugin:
        run = ["-m", "megatron_moe_ext", "run", "--config", "plugin.yaml", "--", sys.executable]
        launch = [*run, *launch]
    return commands.python(
        *launch,
        "--tensorboard-dir=board",
        cwd=folder,
        PYTHONPATH=f"{Path(__file__).parent / 'pretrain_on_cpu'}{os.pathsep}{ROOT}",
        MEGATRON_LM=SCRIPT.parent,
        WANDB_MODE="offline",
        WANDB_ERROR_REPORTING="false",
        **{f"WANDB_{kind}_DIR": folder / kind.lower() for kind in ("CACHE", "CONFIG", "DATA")},
    )[1]


def statistics_of(folder):
    return ext.read_statistics(folder / "statistics")


def tensorboard_of(folder):
    """`{name: {iteration: value}}`."""
    board = EventAccumulator(str(folder / "board")).Reload()
    return {tag: {e.step: e.value for e in board.Scalars(tag)} for tag in board.Tags()["scalars"]}


def records(content):
    """After 7 bytes, a run's file is a LevelDB log: pieces of records, in blocks of 32 KiB."""
    at, record = 7, b""
    while at + 7 <= len(content):
        if (left := -at % 2**15) < 7:
            at += left
        _, size, kind = struct.unpack_from("<IHB", content, at)
        record, at = record + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # a whole record, or the last piece of one
            yield Record.FromString(record)
            record = b""


def wandb_of(folder):
    """The same, from the files of offline runs."""
    logged = {}
    for path in folder.glob("saved/wandb/wandb/offline-run-*/*.wandb"):
        for record in records(path.read_bytes()):
            items = record.history.item
            row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}
            for name, value in row.items():
                logged.setdefault(name, {})[row["_step"]] = value
    return logged


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The folder of a job that stopped after three of its six iterations, and was resumed."""
    folder = tmp_path_factory.mktemp("plugin")
    (folder / "plugin.yaml").write_text(CONFIG)
    flags = "--save saved --load saved --save-interval 3 --wandb-project p --wandb-exp-name e"
    for more in (["--exit-interval=3"], []):
        log = pretrain(folder, *flags.split(), *more, plugin=True)
        assert log.count("megatron-moe-ext is active in Megatron-LM. It counts expert load") == 1
        (folder / "placement.json").rename(folder / f"placement{len(more)}.json")
    return folder


def test_losses_equal_those_of_a_stock_job_that_never_stopped(job, tmp_path):
    assert "megatron-moe-ext" not in pretrain(tmp_path, plugin=False)
    found, wanted = tensorboard_of(job), tensorboard_of(tmp_path)
    assert list(wanted["lm loss"]) == [1, 2, 3, 4, 5, 6]
    for name in ("lm loss", "grad-norm", "lm loss validation"):
        assert found[name] == pytest.approx(wanted[name], rel=1e-5)


def test_statistics_go_on_from_the_resumed_iteration_and_leave_evaluation_out(job):
    found = statistics_of(job)
    assert found.steps == (1, 2, 3, 4, 5, 6)
    assert found.counts.sum(axis=2).tolist() == [[BATCH * WIDTH * TOPK] * LAYERS] * 6


def test_each_launch_writes_a_placement(job):
    for path in (job / "placement0.json", job / "placement1.json"):
        for slots in json.loads(path.read_text())["physical_to_logical_map"]:
            assert len(slots) == 10 and set(slots) == set(range(8))


@pytest.mark.parametrize("read", [tensorboard_of, wandb_of])
def test_the_metrics_reach_its_writers(job, read):
    logged = read(job)
    assert sorted(logged["lm loss"]) == [1, 2, 3, 4, 5, 6]
    assert not [name for name in logged if name.startswith(("moe/agreement", "moe/fallback"))]
    assert logged["moe/replayed_fraction"] == dict.fromkeys(range(1, 7), 0)
    by_rank = statistics_of(job).counts.reshape(6, LAYERS, 2, 4).sum(axis=3)
    wanted = dict(enumerate((by_rank.max(axis=2) / by_rank.mean(axis=2)).mean(axis=1), 1))
    assert logged["moe/rank_imbalance_unbalanced"] == pytest.approx(wanted)
    sent = logged["moe/balancing_bytes_sent"]  # or equal losses would say nothing of balancing
    assert sent[2] + sent[3] > 0 and sent[5] + sent[6] > 0
