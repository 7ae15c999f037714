import json
import math
import os

import pytest
import torch
from click.testing import CliRunner

from megatron_moe_ext.cli import main
from megatron_moe_ext.debug.dumper import Dumper

TOKENS = torch.cartesian_prod(torch.arange(2), torch.arange(5))  # two sequences of five
STATES = torch.randn(12, 10, 8, generator=torch.Generator().manual_seed(0))  # by layer and token


def run(folder, *options):
    arguments = ["compare", str(folder / "a"), str(folder / "b"), *options]
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def compared(folder, *options):
    result = run(folder, *options, "--json")
    found = json.loads(result.stdout)
    assert result.exit_code == (not found["equal"])
    return found


def first(folder, *keys):
    found = compared(folder)["first"]
    return [found[key] for key in keys]


@pytest.fixture
def dump_layout(tmp_path, monkeypatch):
    def dump(side, states, stages=(range(12),), shares=(range(10),)):
        """One rank for each stage's layers and each share of the tokens."""
        for rank, (layers, rows) in enumerate((a, list(b)) for a in stages for b in shares):
            monkeypatch.setenv("RANK", str(rank))
            dumper = Dumper(tmp_path / side, run_name="run")
            for layer in layers:
                for name, value in (
                    ("moe_input", states[layer - 1]),
                    ("moe_output", states[layer]),
                ):
                    value = value if layer or name == "moe_output" else STATES[0]
                    dumper.dump_tokens(name, value[rows], tokens=TOKENS[rows], step=0, layer=layer)

    return dump


INTERLEAVED = [[0, 1, 2, 6, 7, 8], [3, 4, 5, 9, 10, 11]]
SPLIT = [[0, 5, 1, 6, 2], [7, 3, 8, 4, 9], []]


@pytest.mark.parametrize("shares", [SPLIT, [range(10)] * 2], ids=["split", "replicated"])
def test_layouts_align_by_layer_and_token(tmp_path, dump_layout, shares):
    dump_layout("a", STATES)
    dump_layout("b", STATES * (1 + 1e-6), INTERLEAVED, shares)
    assert compared(tmp_path)["equal"]
    assert run(tmp_path).stdout == "All 24 tensors agree within 0.0001.\n"


def test_the_first_layer_and_its_tokens_are_found(tmp_path, dump_layout):
    faulty = STATES.clone()
    faulty[4:, [3, 7]] *= 1.01
    faulty[5:] += 1
    dump_layout("a", faulty, INTERLEAVED, SPLIT)
    dump_layout("b", STATES)
    assert first(tmp_path, "layer", "name", "tokens") == [4, "moe_output", [[0, 3], [1, 2]]]
    assert first(tmp_path, "max_error") == [pytest.approx(0.01 / 1.01, rel=1e-3)]
    text = run(tmp_path).stdout
    assert "layer 4, moe_output" in text and "(sequence:position): 0:3 1:2\n" in text
    assert "other 10." in text and run(tmp_path, "--all").stdout.count("\nmoe_") == 15
    assert compared(tmp_path, "--tolerance", "0.02")["first"]["layer"] == 5


def test_every_copy_of_a_token_is_compared(tmp_path, monkeypatch):
    for side, rank, scale in [("a", 0, 1), ("b", 0, 1), ("b", 1, 2), ("b", 2, 1)]:
        monkeypatch.setenv("RANK", str(rank))
        dumper = Dumper(tmp_path / side, run_name="run")
        dumper.dump_tokens("x", STATES[0] * scale, tokens=TOKENS, step=0, layer=0)
    assert first(tmp_path, "kind", "rows") == ["values", 10]


@pytest.mark.parametrize(
    ("layout", "wanted"),
    [
        ({"shares": [range(9)]}, [0, "tokens only in A", [[1, 4]]]),
        ({"stages": [range(11)]}, [11, "only in A", []]),
    ],
)
def test_what_one_run_lacks_is_a_difference(tmp_path, dump_layout, layout, wanted):
    dump_layout("a", STATES)
    dump_layout("b", STATES, **layout)
    assert first(tmp_path, "layer", "detail", "tokens") == wanted


def dump_pair(folder, a, b, name="x"):
    for side, value in (("a", a), ("b", b)):
        Dumper(folder / side).dump(name, value)


@pytest.mark.parametrize(
    ("a", "b", "kind"),
    [
        (STATES, STATES.bfloat16(), None),
        (STATES[0], STATES[0][:, None], None),
        (torch.zeros(0, 3), torch.zeros(0, 3), None),
        ({"k": [1.0, "s", None]}, {"k": [1.00001, "s", None]}, None),
        (STATES, STATES * 1.001, "values"),
        (STATES * 1e-20, STATES * 2e-20, "values"),
        (torch.tensor([10**9]), torch.tensor([10**9 + 1]), "values"),
        (torch.tensor([-math.inf, 1]), torch.tensor([-math.inf, 2]), "values"),
        (torch.tensor([math.inf, 1]), torch.tensor([1.0, 1]), "values"),
        (torch.ones(2), "text", "values"),
        (torch.tensor([math.nan]), torch.ones(1), "nan"),
        (torch.ones(2, 3), torch.ones(3, 2), "shape"),
        ([1, 2], [1], "missing"),
    ],
)
def test_plain_dumps(tmp_path, a, b, kind):
    dump_pair(tmp_path, a, b)
    assert (compared(tmp_path)["first"] or {}).get("kind") == kind
    assert ("First divergence" in run(tmp_path).stdout) == bool(kind)


@pytest.mark.parametrize(
    "pattern",
    [
        "forward_pass_id=1___rank=0___name=x___dump_index={}___layer_id={}.pt",
        "step=1___rank=0___dump_index={}___name=x___recompute_status=disabled___layer_id={}.pt",
    ],
    ids=["0.5.7", "1.0.1"],
)
def test_sglangs_names_and_repeats(tmp_path, pattern):
    old, dumper = tmp_path / "a" / "sglang_dump_1700000000.5", Dumper(tmp_path / "b")
    old.mkdir(parents=True)
    dumper.on_forward_pass_start()
    for index, state in enumerate(STATES):
        layer = index // 2
        torch.save(state.clone(), old / pattern.format(index + 1, layer))
        dumper.dump("x", state + (index >= 9), layer_id=layer)
    assert compared(tmp_path)["compared"] == 6
    assert first(tmp_path, "step", "layer", "detail") == [1, 4, "repeat 2"]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_objects_are_never_unpickled(tmp_path):
    dump_pair(tmp_path, 1, 1)
    [path] = (tmp_path / "b").rglob("*.pt")
    torch.save({"value": Trap(tmp_path / "sprung"), "meta": {}}, path)
    result = run(tmp_path)
    assert result.exit_code == 2 and "never unpickled" in result.stderr
    assert not (tmp_path / "sprung").exists()


def save_cycle(path):
    value = []
    value.append(value)
    torch.save(value, path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-30]), "it is damaged"),
        (lambda path: path.rename(path.with_name("model.pt")), "needs step, rank"),
        (lambda path: path.unlink(), "holds no dumps"),
        (lambda path: Dumper(path.parents[1]).dump("x", 1), "holds 2 runs"),
        (lambda path: torch.save({"value": 1, "meta": {"tokens": []}}, path), "token positions"),
        (save_cycle, "more than the limit"),
    ],
)
def test_bad_folders(tmp_path, damage, message):
    dump_pair(tmp_path, 1, 1)
    damage(*(tmp_path / "b").rglob("*.pt"))
    result = run(tmp_path)
    assert result.exit_code == 2 and message in result.stderr


def test_bad_arguments(tmp_path):
    assert "cannot be read" in run(tmp_path).stderr
    assert "tolerance is nan" in run(tmp_path, "--tolerance", "nan").stderr


def test_names_are_printed_as_text(tmp_path):
    dump_pair(tmp_path, 1, 2, name="[/red]\x1b[2J")
    assert run(tmp_path).stdout.count(r"[/red]\x1b[2J") == 2
