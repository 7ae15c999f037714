import importlib.util
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist

from megatron_moe_ext.debug import dumper as module
from megatron_moe_ext.debug.dumper import Dumper
from megatron_moe_ext.debug.names import parse_name
from megatron_moe_ext.errors import MoeExtError


@pytest.fixture
def dumper(tmp_path):
    return Dumper(tmp_path, run_name="run")


def files(dumper):
    return sorted(dumper.start().iterdir())


def default_dumper():
    """The module's `dumper`, as a new process would make it."""
    spec = importlib.util.spec_from_file_location("fresh", module.__file__)
    fresh = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(fresh)
    return fresh.dumper


def test_it_is_off_by_default_and_then_touches_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    dumper = default_dumper()
    dumper.on_forward_pass_start()
    dumper.dump("x", object())  # which it would refuse if it looked
    dumper.dump_tokens("x", object(), tokens=None, step=0, layer=0)
    assert not list(tmp_path.iterdir()) and capsys.readouterr() == ("", "")


def test_the_environment_turns_it_on(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_EXT_DUMP_DIR", str(tmp_path))
    monkeypatch.setenv("MOE_EXT_DUMP_RUN", "mine")
    default_dumper().dump("x", 1)
    assert len(list((tmp_path / "mine").iterdir())) == 1


def test_names_and_content_follow_sglang(dumper):
    dumper.on_forward_pass_start()
    dumper.dump("hidden", torch.ones(2, requires_grad=True), layer_id=torch.tensor(3))
    dumper.on_forward_pass_start()
    dumper.dump("extras", {"ids": np.arange(2), "scale": (0.5, None)}, rank=7)
    assert [path.name for path in files(dumper)] == [
        "step=1___rank=0___dump_index=1___name=hidden___layer_id=3.pt",
        "step=2___rank=0___dump_index=2___name=extras___user_rank=7.pt",
    ]
    first, second = (torch.load(path, weights_only=True) for path in files(dumper))
    assert first["meta"] == {"step": 1, "rank": 0, "dump_index": 1, "name": "hidden", "layer_id": 3}
    assert first["value"].tolist() == [1, 1]
    assert (second["value"]["ids"].tolist(), second["value"]["scale"]) == ([0, 1], [0.5, None])


def test_a_view_saves_only_itself(dumper):
    dumper.dump("x", torch.zeros(10**6)[:2])
    assert files(dumper)[0].stat().st_size < 4000


def test_echo_prints_one_short_line_and_needs_no_folder(capsys):
    Dumper(echo=True).dump("x", torch.zeros(200, 200, 8))
    line = capsys.readouterr().err
    assert "shape=[200, 200, 8] torch.float32" in line and len(line) < 200


def test_no_name_or_tag_leaves_the_folder_or_changes_on_the_way(tmp_path):
    rng, parts = random.Random(0), ["..", "/", "\\", "_", "___", "=", "%2F", "\0", "é", ".", "a"]
    texts = ["../../x", "a___step=9", *("".join(rng.choices(parts, k=4)) for _ in range(60))]
    dumper = Dumper(tmp_path / "deep" / "dumps", run_name="../..")
    for text in texts:
        dumper.dump(text, 1, **{text: text})
    written = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {path.parent.resolve().parent for path in written} == {tmp_path / "deep" / "dumps"}
    tags = sorted((parse_name(path.stem) for path in written), key=lambda t: int(t["dump_index"]))
    assert tags == [
        {"step": "0", "rank": "0", "dump_index": str(n), "name": text, text: text}
        for n, text in enumerate(texts, 1)
    ]
    assert Dumper(tmp_path, run_name="..").start().resolve().parent == tmp_path


def test_ranks_share_a_run_name_through_the_store(tmp_path, monkeypatch):
    def two_dumpers_of_a_new_rank():
        monkeypatch.setattr(module, "_dumpers_made", module.Counter())
        return [Dumper(tmp_path).start(), Dumper(tmp_path).start()]

    store = dist.HashStore()
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_rank", lambda: 0)
    monkeypatch.setattr(dist.distributed_c10d, "_get_default_store", lambda: store)
    first, second = two_dumpers_of_a_new_rank()
    assert two_dumpers_of_a_new_rank() == [first, second] and first != second


def test_ranks_that_cannot_agree_on_a_name_say_so(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(MoeExtError, match="set run_name"):
        Dumper(tmp_path).dump("x", 1)


def test_refusals(dumper, tmp_path):
    with pytest.raises(MoeExtError, match="holds a range"):
        dumper.dump("x", [range(2)])
    with pytest.raises(MoeExtError, match="longer than 255 bytes"):
        dumper.dump("x" * 300, 1)
    with pytest.raises(MoeExtError, match=r"one integer \(sequence, position\) per row"):
        dumper.dump_tokens("x", torch.ones(2, 4), tokens=[[0, 0]], step=0, layer=0)
    dumper.dump("x", 1)
    with pytest.raises(MoeExtError, match="already holds a run's dumps"):
        Dumper(tmp_path, run_name="run").start()
    with pytest.raises(MoeExtError, match="Cannot write"):
        Dumper(files(dumper)[0]).start()
