"""Files as people save them, bad input, limits and fuzzing."""

import contextlib
import copy
import gzip
import io
import json
import os
import random
import tracemalloc

import numpy as np
import pytest

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.files import read_json, read_yaml
from megatron_moe_ext.models.shape import as_shape
from megatron_moe_ext.rollouts.payload import check_size
from megatron_moe_ext.rollouts.readers import records as reader
from megatron_moe_ext.rollouts.readers.read import parse_rollouts, read_rollouts
from megatron_moe_ext.rollouts.routes import Routes
from megatron_moe_ext.rollouts.store import save_rollouts
from tests.support.data import DATA, MODELS, rollouts_file
from tests.support.replies import (
    SHAPE,
    b64,
    content,
    decoded,
    npy_bytes,
    records,
    vllm_payload,
    write_lines,
)
from tests.unit import test_read_sglang_megatron as others
from tests.unit import test_read_vllm as vllm

RECORDS = records(rollouts_file("glm4moe", "fp32"))[:3]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
IDS = decoded(RECORDS[0]["routed_experts"])
ENCODINGS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n  \n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}
LAYOUTS = {
    "lines": LINES,
    "array": json.dumps(RECORDS),
    "pretty array": json.dumps(RECORDS, indent=2),
    "pretty objects": "\n".join(json.dumps(r, indent="\t", sort_keys=True) for r in RECORDS),
    "joined files": "\ufeff".join(LINES.splitlines(keepends=True)),
}


def read(path, **given):
    return [content(rollout) for rollout in read_rollouts(path, **given)]


CLEAN = read(rollouts_file("glm4moe", "fp32"))[:3]


@pytest.fixture
def saved(tmp_path):
    def save(data, name="Été 1.JSONL"):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return tmp_path / name

    return save


@pytest.mark.parametrize("encode", ENCODINGS.values(), ids=ENCODINGS)
def test_files_as_people_save_them(saved, encode):
    for layout, text in LAYOUTS.items():
        assert read(saved(encode(text), "a.JSON")) == CLEAN
        assert read(saved(gzip.compress(encode(text)), "a.json.GZ")) == CLEAN
        assert "pretty" in layout or read(saved(encode(text))) == CLEAN
    stream, prompt = vllm.response("generate_stream"), vllm.request("generate")["token_ids"]
    variant = saved(encode(stream.read_text()))
    assert read(variant, prompt_token_ids=prompt) == read(stream, prompt_token_ids=prompt)


@pytest.mark.parametrize("encode", ENCODINGS.values(), ids=ENCODINGS)
def test_configs_as_people_save_them(saved, encode):
    config = (MODELS["glm4moe"] / "config.json").read_text()
    assert as_shape(saved(encode(config), "config.json").parent) == SHAPE
    settings = saved(encode("lr: 1e-6\nsteps: 010\nrange: 2:30\n"), "Réglages.YAML")
    assert read_yaml(settings) == {"lr": 1e-6, "steps": 10, "range": "2:30"}


def test_yaml_takes_colons_in_lists_and_names_a_tab(saved):
    assert read_yaml(saved("rollouts: [run-12:30.jsonl]")) == {"rollouts": ["run-12:30.jsonl"]}
    with pytest.raises(MoeExtError, match=r"character '\\t' .* line 2"):
        read_yaml(saved("mode: off\nsteps:\t2"))


@pytest.mark.parametrize("text", ["a:\n\tb: 1", "a: !!bool x", "? [[1]]\n: 2", "%YAML 1.3\n---"])
def test_bad_yaml_raises_our_error(saved, text):
    with pytest.raises(MoeExtError, match="not valid YAML"):
        read_yaml(saved(text))


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_npy_version(version):
    file = io.BytesIO()
    np.lib.format.write_array(file, IDS, version)
    assert content(*parse_rollouts(RECORDS[0] | {"routed_experts": file.getvalue()})) == CLEAN[0]


def test_a_repeated_key_in_a_config_is_refused(saved):
    for read_config in (read_json, read_yaml):
        with pytest.raises(MoeExtError, match="'a' appears twice"):
            read_config(saved('{"a": 1, "a": 2}'))


def test_a_pipe():
    source, sink = os.pipe()
    os.write(sink, LINES.encode())
    os.close(sink)
    with open(source):
        assert read(f"/dev/fd/{source}") == CLEAN


def test_what_pythons_json_writes_is_read(saved):
    odd = {"note": 'é\\"😀\u2028', "values": [float("-inf"), True, None, 2**70]}
    path = saved("\n" + json.dumps([odd, odd], ensure_ascii=False))
    assert list(reader.read_records(path)) == [(f"{path} record {n} (line 2)", odd) for n in (1, 2)]


def peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_does_not_grow_with_the_file(saved):
    record = json.dumps(RECORDS[0] | {"text": "x" * 50_000})
    path = saved("\n".join([record] * 200))
    counted = []
    assert peak_bytes(lambda: counted.extend(1 for _ in read_rollouts(path))) < 2e6
    assert len(counted) == 200 and path.stat().st_size > 1e7


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (LINES[:-40], r"record 3 \(line 3\): not valid JSON .*Save each record or reply whole"),
        (LINES.replace("}\n", "\n", 1), r"record 1 \(line 1\): not valid JSON .*delimiter: column"),
        (json.dumps(RECORDS)[:-1], "not valid JSON"),
        (gzip.compress(LINES.encode()), r"end its name in \.gz"),
        (LINES.encode("utf-16"), "not as UTF-16"),
        (LAYOUTS["pretty array"], r"\.json as JSON of any layout"),
        (npy_bytes(IDS), "not text"),
        ("", "holds no rollouts"),
        ("[]", "holds no rollouts"),
        ("7", "record 1 .*is no reply"),
        ("<html>502 Bad Gateway</html>", "record 1 .*not valid JSON"),
        ('{"a": 1, "a": 2}', "appears twice"),
        ('{"a":' * 200_000, "recursion"),
        ('{"a": ' + "9" * 5000 + "}", "record 1"),
    ],
    ids=range(14),
)
def test_bad_files(saved, data, message):
    with pytest.raises(MoeExtError, match=f"Été 1.JSONL.*{message}"):
        read(saved(data))


def test_cut_gzip_data(saved):
    with pytest.raises(MoeExtError, match="gzip data is cut short"):
        read(saved(gzip.compress(LINES.encode())[:-20], "a.jsonl.gz"))


def test_missing_files_and_folders(tmp_path):
    for path in (tmp_path / "absent", tmp_path):
        with pytest.raises(MoeExtError, match="cannot be read"):
            read(path)


def test_folders_and_patterns_are_read_in_the_order_of_their_numbers(tmp_path, monkeypatch):
    run = tmp_path / "run [1]"
    (run / "step_10").mkdir(parents=True)
    write_lines(run / "step_2.jsonl", RECORDS[:1])
    save_rollouts(run / "step_9.safetensors", parse_rollouts(RECORDS[1]))
    (run / "step_10" / "rank[0].gz").write_bytes(gzip.compress(json.dumps(RECORDS[2]).encode()))
    (run / ".unfinished.tmp").write_text("{")
    (run / "the latest").symlink_to("step_10")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert read(run) == read(f"{tmp_path}/run*/**") == read("~/**/**/*[.]*") == CLEAN
    assert read(run / "step_10" / "rank[0].gz") == read(tmp_path / "*/*/*.gz") == CLEAN[2:]
    (run / "step_3.jsonl").touch()
    with pytest.raises(MoeExtError, match=r"step_3\.jsonl: holds no rollouts"):
        read(run)


def claiming(shape):
    header = repr({"descr": "|u1", "fortran_order": False, "shape": shape}).encode()
    return b64(b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header + IDS.tobytes())


PROMPT, TOKENS = RECORDS[0]["prompt_token_ids"], RECORDS[0]["token_ids"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"routed_experts": vllm_payload(IDS)[:-1] + "*"}, "not valid base64"),
        ({"routed_experts": vllm_payload(IDS)[:-8]}, "was cut or changed"),
        ({"routed_experts": vllm_payload(IDS.astype(object))}, "cannot be read as object ids"),
        ({"routed_experts": vllm_payload(IDS * 1.0)}, "holds floats"),
        ({"routed_experts": vllm_payload(IDS.ravel())}, "Give .rows, layers, topk"),
        ({"routed_experts": claiming((10**6, 128, 16))}, "704 bytes .* into shape"),
        ({"routed_experts": claiming((1, 4, 4))}, "704 bytes .* into shape"),
        ({"routed_experts": claiming("square")}, "no valid .npy header"),
        ({"routed_experts": vllm_payload(IDS[2:])}, "do not echo the start offset"),
        ({"routed_experts": vllm_payload(np.r_[IDS, IDS[:1]])}, "EOS included"),
        ({"routed_experts": None}, "--enable-return-routed-experts"),
        ({"routed_experts_prompt_start": 10**12}, "start offset is 1000000000000"),
        ({"routed_experts_prompt_start": True}, "start offset is True"),
        ({"token_ids": PROMPT + TOKENS, "logprobs": None}, "token_ids repeats the prompt"),
        ({"token_ids": [-100, *TOKENS[1:]]}, "-100, which is no token id"),
        ({"token_ids": "text"}, "token_ids holds text"),
        ({"logprobs": [-1.0]}, "1 logprobs for"),
        ({"logprobs": [float("nan")] * len(TOKENS)}, "logprob 0 is not finite"),
        ({"reward": "good"}, "reward holds text"),
    ],
    ids=range(19),
)
def test_bad_records_are_named_and_allocate_nothing(tmp_path, change, message):
    path = write_lines(tmp_path / "bad.jsonl", [RECORDS[0], RECORDS[0] | change])

    def refuse():
        with pytest.raises(MoeExtError, match=rf"bad.jsonl record 2 \(line 2\): .*{message}"):
            read(path)

    assert peak_bytes(refuse) < 2e6


def test_limits():
    check_size(10**6, 128, 16)
    cell = np.zeros((1, 1, 1), np.uint8)
    for shape in [(2**24 + 1, 1, 1), (1, 1025, 1), (1, 1, 257), (2**21 + 1, 128, 16)]:
        with pytest.raises(MoeExtError, match="exceed the limits"):
            Routes(np.broadcast_to(cell, shape))
    with pytest.raises(MoeExtError, match="exceed the limits"):
        Routes.from_vllm(cell, num_tokens=10**12, start=10**12 - 2)


def test_a_record_beyond_the_limit(saved, monkeypatch):
    monkeypatch.setattr(reader, "MAX_MB", 1)
    for name in ("a.jsonl", "a.json"):
        with pytest.raises(MoeExtError, match="the limit of 1 MB"):
            read(saved(json.dumps(RECORDS[0] | {"text": "x" * 10**6}), name))


def test_a_cut_file_never_yields_part_of_a_rollout(saved):
    rng = random.Random(0)
    for text in LAYOUTS.values():
        for _ in range(30):
            found = []
            with contextlib.suppress(MoeExtError):
                path = saved(text[: rng.randrange(len(text))], rng.choice(["a.json", "a.jsonl"]))
                found.extend(map(content, read_rollouts(path)))
            assert found == CLEAN[: len(found)]


def is_refused(call):
    """Any error but ours escapes. What is accepted has to be consistent."""
    try:
        rollouts = list(call())
    except MoeExtError as error:
        assert len(str(error)) < 1000
        return True
    for rollout in rollouts:
        if rollout.routes is None:
            assert rollout.prompt_length == len(rollout.token_ids)
            continue
        assert rollout.routes.expert_ids.shape[0] == len(rollout.token_ids) >= rollout.prompt_length
        assert -1 <= rollout.routes.expert_ids.min() <= rollout.routes.expert_ids.max() < 16
    return False


JUNK = [None, True, -1, 0, 2**70, 1.5, float("nan"), "", "x", [], [None], [[]], [[1], 2], {}]
JUNK += [{"content": 1}, ["tensor", 1], ["ndarray", {}], [{}], "[DONE]", "AAAA"]
FUZZED = [
    RECORDS[0],
    vllm.reply("chat"),
    vllm.reply("completions_n2"),
    [chunk | {"prompt_token_ids": [1] * 11} for chunk in vllm.chunks("generate_stream")],
    vllm.split_reply(vllm.IDS[:, 1:]),
    json.loads(json.dumps(vllm.offline(vllm.RECORD["routed_experts"]), default=vars)),
    [others.native(n) | {"prompt_token_ids": others.PROMPT} for n in (1, others.G)],
    [*others.completion_chunks(), others.openai(routed_experts=others.PAYLOAD)],
    others.openai(others.CHAT_WITH_IDS | {"meta_info": others.native()["meta_info"]}),
    others.megatron_reply({"message": others.SERVED}),
    others.megatron_request(others.PROMPT, others.TAGGED),
]


def mutated(value, rng):
    """A copy in which one part, at any depth, is junk or gone."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return rng.choice(JUNK)
    value = copy.copy(value)
    key = rng.choice(list(value)) if isinstance(value, dict) else rng.randrange(len(value))
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = mutated(value[key], rng)
    return value


@pytest.mark.filterwarnings("ignore::megatron_moe_ext.errors.MoeExtWarning")
@pytest.mark.parametrize("seed", range(len(FUZZED)))
def test_fuzzed_replies(seed):
    rng, clean = random.Random(seed), FUZZED[seed]
    assert parse_rollouts(clean, model=SHAPE)
    replies = [mutated(mutated(clean, rng) if n % 2 else clean, rng) for n in range(400)]
    refused = [is_refused(lambda r=r: parse_rollouts(r, model=SHAPE)) for r in replies]
    assert any(refused) and not all(refused)


def damaged(data, rng, within=None):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(within or len(data))
        data[at : at + rng.randint(0, 2)] = rng.choice([rng.randbytes(1), b"", b"9", b"-", b"("])
    return bytes(data)


def test_fuzzed_bytes(saved):
    rng, stream = random.Random(0), (DATA / "http" / "chat_stream.response.sse").read_bytes()
    refused = []
    files = {"a.json": LINES.encode(), "a.gz": gzip.compress(LINES.encode(), mtime=0), "a": stream}
    for name, data in [*files.items()] * 100:
        path = saved(damaged(data, rng), name)
        refused.append(is_refused(lambda path=path: read_rollouts(path, model=SHAPE)))
    assert any(refused) and not all(refused)


def test_a_fuzzed_npy_header_is_refused_or_harmless():
    rng, accepted = random.Random(0), 0
    for _ in range(1000):
        record = RECORDS[0] | {"routed_experts": b64(damaged(npy_bytes(IDS), rng, within=100))}
        with contextlib.suppress(MoeExtError):
            assert content(*parse_rollouts(record)) == CLEAN[0]
            accepted += 1
    assert 0 < accepted < 200
