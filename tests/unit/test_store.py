import contextlib
import gzip
import random
import tracemalloc

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.rollouts import store
from megatron_moe_ext.rollouts.readers.read import read_rollouts
from megatron_moe_ext.rollouts.routes import declared
from megatron_moe_ext.rollouts.store import load_rollouts, save_rollouts
from tests.support.data import DATA, MODELS, rollouts_file
from tests.support.replies import SHAPE, content, random_ids, records, rollout_of

VERSION_1 = DATA / "rollouts_v1.safetensors"
GAP = [[-1, -1], [-1, -1]]
IN_VERSION_1 = [
    ([7, 8, 9], 2, [-0.5], [[[0, 0], [255, 0]], [[0, 0], [1, 2]], GAP], 1.0),
    ([7, 6, 5, 4], 3, None, [GAP, GAP, [[0, 0], [3, 4]], GAP], None),
]
VERSION_2 = DATA / "rollouts_v2.safetensors"
IN_VERSION_2 = [
    ([7, 8, 9], 2, [-0.5], [[[0, 0], [255, 0]], GAP, GAP], 1.0),
    ([3, 2], 2, [], None, 0.0),
    IN_VERSION_1[1],
    ([], 0, [], None, None),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "étape 1.SAFETENSORS"


def contents(rollouts):
    return [content(rollout) for rollout in rollouts]


def excused(rollouts):
    return [r.routes and np.flatnonzero(declared(r.routes)).tolist() for r in rollouts]


@pytest.mark.parametrize("layers", [None, [0], []])
def test_version_1_stays_readable_with_its_start_offsets(layers):
    assert contents(load_rollouts(VERSION_1)) == IN_VERSION_1
    assert excused(load_rollouts(VERSION_1, layers=layers)) == [[], [0, 1]]


def test_version_1_declares_no_other_gap(path):
    ids = np.ones((3, 5, 2, 1), int)
    ids[0, :4], ids[1, 1], ids[2, 0, 0] = -1, -1, -1
    save_rollouts(path, [rollout_of(one, prompt_length=2) for one in ids])
    tensors = {name: value for name, value in load_file(path).items() if name != "declared"}
    tensors["index"] = tensors["index"][:, :4].copy()
    save_file(tensors, path, {"format": "megatron-moe-ext rollouts", "version": "1"})
    assert excused(load_rollouts(path)) == [[0, 1], [], []]


def test_version_2_stays_readable_and_is_what_we_write(path):
    rollouts = load_rollouts(VERSION_2)
    assert contents(rollouts) == IN_VERSION_2
    assert excused(rollouts) == [[1], None, [0], None]
    mask, *others = (rollout.sampling_mask for rollout in rollouts)
    assert (mask.token_ids.tolist(), mask.offsets.tolist()) == ([70_000, 9, 0], [0, 3])
    assert others == [None] * 3
    save_rollouts(path, rollouts)
    old, new = load_file(VERSION_2), load_file(path)
    assert old.keys() == new.keys() and old["experts"].dtype == new["experts"].dtype == np.uint8
    for name in ("experts", "declared", "sampling_masks"):
        assert np.array_equal(old[name], new[name])


@pytest.mark.parametrize("kind", ["bf16", "multi_turn"])
def test_real_rollouts_come_back_exactly(path, kind):
    source = rollouts_file("qwen3moe_dense0", kind)
    save_rollouts(path, read_rollouts(source))
    wanted = contents(read_rollouts(source))
    assert contents(load_rollouts(path)) == wanted
    starts = [record.get("routed_experts_prompt_start", 0) for record in records(source)]
    assert excused(load_rollouts(path)) == [list(range(start)) for start in starts]
    assert contents(read_rollouts(str(path), model=MODELS["qwen3moe_dense0"])) == wanted
    with pytest.raises(MoeExtError, match="Pass no prompt or start"):
        list(read_rollouts(path, start=3))


@pytest.mark.parametrize(("experts", "width"), [(256, 1), (257, 2), (70_000, 4)])
def test_bytes_per_id_with_gaps(path, experts, width):
    rng = np.random.default_rng(0)
    small, large = rng.integers(8, size=(2, 400, 24, 8))
    large[5, 5, 5], large[100:150], large[7, 3] = experts - 1, -1, -1
    rollouts = [rollout_of(small, None, 399, [-0.1, -1e-60], 0), rollout_of(large, None, 401, [])]
    save_rollouts(path, rollouts)
    assert contents(load_rollouts(path)) == contents(rollouts)
    assert width < path.stat().st_size / (2 * large.size) < width + 0.05


def test_a_rank_reads_only_its_samples_and_layers(path):
    ids = np.random.default_rng(0).integers(256, size=(100, 200, 32, 8))
    save_rollouts(path, map(rollout_of, ids))
    tracemalloc.start()
    found = load_rollouts(path, samples=[71, 3], layers=range(8, 16))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 5
    for rollout, number in zip(found, [71, 3], strict=True):
        assert np.array_equal(rollout.routes.expert_ids[:-1, 8:16], ids[number, :, 8:16])
        assert rollout.routes.truncate(9)._absent_layers == {*range(8), *range(16, 32)}
        assert (rollout.routes.expert_ids[:, 16:] == -1).all()
    with pytest.raises(MoeExtError, match="only some layers"):
        save_rollouts(path, found)


@pytest.mark.parametrize(
    ("part", "message"),
    [({"samples": [2]}, "2 samples"), ({"layers": [2]}, "2 layers"), ({"samples": [-1]}, "is -1")],
)
def test_parts_that_the_file_lacks(part, message):
    with pytest.raises(MoeExtError, match=message):
        load_rollouts(VERSION_1, **part)


def test_a_failed_write_leaves_the_old_file(path, monkeypatch):
    def fill_disk(tensors, scratch, metadata):
        scratch.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    rollouts = load_rollouts(VERSION_1)
    save_rollouts(path, rollouts)
    monkeypatch.setattr(store, "save_file", fill_disk)
    with pytest.raises(MoeExtError, match="No space left"):
        save_rollouts(path, rollouts[:1])
    assert list(path.parent.iterdir()) == [path]
    assert contents(load_rollouts(path)) == IN_VERSION_1


def test_the_file_gets_ordinary_permissions(path):
    save_rollouts(path, load_rollouts(VERSION_1))
    path.with_name("other").touch()
    assert path.stat().st_mode == path.with_name("other").stat().st_mode


def test_what_cannot_be_saved(path):
    ids = random_ids(np.random.default_rng(0), 3, 4, 4, 16)
    with pytest.raises(MoeExtError, match="unlike the first rollout"):
        save_rollouts(path, [rollout_of(ids), rollout_of(ids[:, 1:])])
    with pytest.raises(MoeExtError, match="no rollouts to save"):
        save_rollouts(path, [])
    path.touch()
    with pytest.raises(MoeExtError, match="Cannot write"):
        save_rollouts(path / "file", [rollout_of(ids)])


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"version": "3"}, {}, "format version 3.*Upgrade"),
        ({"version": "2"}, load_file(VERSION_2) | {"declared": np.zeros(6, bool)}, "damaged"),
        ({"version": "2"}, load_file(VERSION_2) | {"sampling_masks": np.full(4, 3)}, "lacks the"),
        ({"format": "pt"}, {}, "holds no rollouts"),
        ({}, {"index": np.array([[10**12, 1, 0, 9], [4, 3, 0, 9]])}, "exceed the limits"),
        ({}, {"token_ids": np.zeros(6, np.int32)}, "index does not match"),
        ({}, {"experts": np.zeros((2, 7, 2), np.float32)}, "damaged"),
        ({}, {"gaps": load_file(VERSION_1)["gaps"][::-1].copy()}, "damaged"),
    ],
)
def test_files_that_are_newer_or_lie(path, metadata, tensors, message):
    with safe_open(VERSION_1, "np") as file:
        save_file(load_file(VERSION_1) | tensors, path, file.metadata() | metadata)
    with pytest.raises(MoeExtError, match=f"étape 1.*{message}"):
        list(read_rollouts(path))


@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda data: data[:-3], "Pass a whole file"), (gzip.compress, "gunzip")],
)
def test_cut_and_zipped_files(path, change, message):
    path.write_bytes(change(VERSION_1.read_bytes()))
    with pytest.raises(MoeExtError, match=message):
        list(read_rollouts(path, model=SHAPE))


def test_fuzzed_files_raise_only_our_error(path):
    rng, clean, accepted = random.Random(0), VERSION_1.read_bytes(), 0
    for _ in range(600):
        data = bytearray(clean)
        data[rng.randrange(len(data))] = rng.choice([0, 1, 255, ord("9"), rng.randrange(256)])
        path.write_bytes(data)
        with contextlib.suppress(MoeExtError):
            assert [len(rollout.token_ids) for rollout in read_rollouts(path)] == [3, 4]
            accepted += 1
    assert 0 < accepted < 300
