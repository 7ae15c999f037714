"""Each remedy that a reader's error offers, followed as a user would follow it.

Where the remedy is an engine's flag, the engine's other reply stands in for the new request.
"""

import bz2
import gzip
import io
import json
import lzma
import re
import tarfile
import zipfile
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.models.shape import ModelShape
from megatron_moe_ext.placement.placement import Placement
from megatron_moe_ext.rollouts.readers.read import parse_rollouts, read_rollouts
from megatron_moe_ext.rollouts.routes import Routes
from megatron_moe_ext.rollouts.store import save_rollouts
from tests.support.data import MODELS
from tests.support.replies import (
    SHAPE,
    content,
    expected,
    nemo_payload,
    nemo_rows,
    prime_payload,
    random_ids,
    sglang_payload,
    vllm_payload,
    write_lines,
)
from tests.unit import test_read_vllm as vllm
from tests.unit.test_check import SIZES, report, run

PROMPT, TOKENS = list(range(20)), list(range(30, 36))
LONGER = random_ids(np.random.default_rng(0), 27, 4, 4, 16)  # two tokens past the stop
LONGER[:, 0] = 0
IDS = LONGER[:25]
RECORD = {"prompt_token_ids": PROMPT, "token_ids": TOKENS, "routed_experts": vllm_payload(IDS)}
WANTED, LATE = expected(PROMPT, TOKENS, None, IDS), expected(PROMPT, TOKENS, None, IDS[12:], 12)
CONFIG = json.loads((MODELS["glm4moe"] / "config.json").read_text())
UNKNOWN = CONFIG | {"model_type": "new", "architectures": None}


def refusal(call, *arguments, **keywords):
    with pytest.raises(MoeExtError) as error:
        list(call(*arguments, **keywords))
    assert len(str(error.value)) < 2000
    return str(error.value)


def attempt(routes=None, **changes):
    """The record with other fields, read with the keywords among `changes`."""
    keys = {"model", "start", "placement"} & changes.keys()
    given = {key: changes.pop(key) for key in keys} | {"prompt_token_ids": changes.pop("ask", None)}
    record = RECORD | changes | ({} if routes is None else {"routed_experts": routes})
    return partial(parse_rollouts, record, **given)


RAW, SLOTS = sglang_payload(IDS), np.where(IDS.any(axis=2, keepdims=True), IDS + 4, 0)
PLACEMENT = Placement([[0, 1, 2, 3, *range(16)]] * 3, num_ranks=2)
# What went wrong, the remedy's words, and the attempt that follows them.
REMEDIES = [
    (attempt(RAW), "pass the model: model=", attempt(RAW, model=MODELS["glm4moe"])),
    (attempt(RAW), "model=ModelShape(", attempt(RAW, model=ModelShape(4, [1, 2, 3], 16, 4))),
    (attempt(RAW, model=UNKNOWN), "model=ModelShape(", attempt(RAW, model=SHAPE)),
    (attempt(model="zai-org/GLM-4.5"), "model's folder", attempt(model=MODELS["glm4moe"])),
    (attempt(model={"model_type": "glm4_moe"}), "whole config.json", attempt(model=CONFIG)),
    (attempt(model=SimpleNamespace(**CONFIG)), "config as a dict", attempt(model=CONFIG)),
    (attempt(model=ModelShape(4, [2, 3, 4], 16, 4)), "counted from 0", attempt(model=SHAPE)),
    (attempt(model=ModelShape(4, [1, 2, 3], 16, 2)), "from this model", attempt(model=SHAPE)),
    (attempt(RAW, model=ModelShape(3, [1], 16, 4)), "dense ones too", attempt(RAW, model=SHAPE)),
    (attempt(SLOTS, model=SHAPE), "placement", attempt(SLOTS, model=SHAPE, placement=PLACEMENT)),
    (
        attempt(prompt_token_ids=None),
        "prompt_token_ids=",
        attempt(prompt_token_ids=None, ask=PROMPT),
    ),
    (attempt(ask=PROMPT[1:]), "Pass this request's", attempt(ask=PROMPT)),
    (attempt(token_ids=None), "generated ones as token_ids", attempt()),
    (attempt(token_ids=PROMPT + TOKENS), "Keep the generated ids only", attempt()),
    (attempt(token_ids=[*TOKENS, -100]), "Leave padding out", attempt()),
    (attempt(token_ids=[*TOKENS, 0, 0]), "without padding", attempt()),
    (attempt(IDS * 1.0), "Give integers", attempt((IDS * 1.0).astype(int))),
    (attempt(IDS.reshape(25, 16)), "Give [rows, layers, topk]", attempt(IDS)),
    (attempt(prime_payload(IDS), start=3), "Pass no other", attempt(prime_payload(IDS))),
    (attempt({"data": "AAAA"}), "value unchanged", attempt(prime_payload(IDS))),
    (attempt("nrlre2:"), "its value unchanged", attempt(nemo_payload(nemo_rows(IDS)))),
    (attempt(vllm_payload(IDS)[:-8]), "save the reply again", attempt()),
]


@pytest.mark.parametrize(("wrong", "remedy", "corrected"), REMEDIES, ids=[r[1] for r in REMEDIES])
def test_a_remedy_gives_the_right_rollout(wrong, remedy, corrected):
    assert remedy in refusal(wrong)
    assert content(*corrected()) == WANTED


def test_the_array_of_a_later_nemo_rl_string():
    item = {"prompt_token_ids": PROMPT, "generation_token_ids": TOKENS}
    assert "the array" in refusal(parse_rollouts, item | {"routed_experts": "nrlre2:"})
    assert (
        content(*parse_rollouts(item | {"routed_experts": torch.tensor(nemo_rows(IDS))})) == WANTED
    )


@pytest.mark.parametrize("encode", [sglang_payload, vllm_payload])
def test_surplus_rows_are_named_and_no_offset_is_offered(encode):
    surplus = partial(attempt, encode(LONGER[12:]), model=SHAPE)
    message = refusal(surplus(start=12))
    assert "2 are surplus. Speculative decoding" in message
    # An offset of 10 would fit the count, and put every row two tokens early.
    assert re.findall(r"\d+", message) == ["15", "26", "12", "13", "2"]
    assert re.findall(r"\d+", refusal(surplus())) == ["15", "26", "0", "25"]
    assert content(*attempt(encode(IDS[12:]), model=SHAPE, start=12)()) == LATE  # once it is off


def test_cut_tokens_are_read_whole_and_then_truncated():
    assert "EOS included, then truncate()" in refusal(attempt(token_ids=TOKENS[:-1]))
    [whole] = attempt()()
    assert whole.routes.truncate(25) == Routes(IDS)


def test_each_way_to_give_the_offset(tmp_path):
    record = RECORD | {"routed_experts": vllm_payload(IDS[12:])}
    message = refusal(parse_rollouts, record)
    for field in re.findall(r"routed_experts_\w+", message):
        assert content(*parse_rollouts(record | {field: 12})) == LATE
    assert "start=" in message and content(*parse_rollouts(record, start=12)) == LATE
    path = write_lines(tmp_path / "late.jsonl", [record])
    assert "--start" in message and report(path, "--start", 12)["declared"] == 12


def test_the_flags_that_an_unknown_family_asks_for(tmp_path):
    path = write_lines(tmp_path / "reply.json", [RECORD | {"routed_experts": RAW}])
    result = run(path, "--model", write_lines(tmp_path / "config.json", [UNKNOWN]))
    assert result.exit_code == 2 and "config.json: it is not known" in result.stderr
    values = dict(zip(SIZES[::2], SIZES[1::2], strict=True)) | {"--moe-layers": "1-4"}
    flags = [
        part for flag in re.findall(r"--[\w-]+", result.stderr) for part in (flag, values[flag])
    ]
    assert report(path, *flags)["faults"] == []


def test_a_request_file_that_is_no_json_body(tmp_path):
    (path := tmp_path / "request.sh").write_text("curl -d @body.json")
    reply = vllm.response("generate")
    assert "Pass the JSON body" in run(reply, "--request", path).stderr
    assert report(reply, "--request", write_lines(path, [vllm.request("generate")]))["faults"] == []


@pytest.mark.parametrize(
    ("wrong", "remedy", "corrected"),
    [
        ("chat_stream", "stream: false", "chat"),
        ("completions_stream", "stream from /inference/v1/generate", "generate_stream"),
        ("completions_default_no_token_ids", "return_token_ids: true", "completions"),
    ],
)
def test_a_changed_request(wrong, remedy, corrected):
    assert remedy in refusal(read_rollouts, vllm.response(wrong))
    prompt = vllm.request(corrected).get("token_ids")
    [rollout] = read_rollouts(vllm.response(corrected), prompt_token_ids=prompt)
    assert rollout.routes.holes() == []


LINE = json.dumps(RECORD).encode()


def zipped(data):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.jsonl", data)
    return file.getvalue()


def tarred(data):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        member = tarfile.TarInfo("a.jsonl")
        member.size = len(data)
        archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


def zstd(data):
    """A frame of one stored block."""
    return b"\x28\xb5\x2f\xfd\x00\x58" + (len(data) << 3 | 1).to_bytes(3, "little") + data


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("zstd", zstd),
        ("xz", lzma.compress),
        ("bzip2", bz2.compress),
        ("zip", zipped),
        ("tar", tarred),
        ("parquet", lambda data: b"PAR1\x15\x04\x15\xc0\x01" + data + b"PAR1"),
    ],
)
def test_other_formats_get_the_list_of_those_that_are_read(tmp_path, name, pack):
    (path := tmp_path / "rollouts").write_bytes(pack(LINE))
    message = refusal(read_rollouts, path)
    assert message.startswith(str(path)) and "as JSON Lines or an event stream" in message
    assert re.search(rf"(Unpack|Load) [^.]*\b{name}\b", message)
    path.write_bytes(LINE)
    assert content(*read_rollouts(path)) == WANTED


def test_pt_and_npz_files_are_loaded_in_python(tmp_path):
    arrays = {key: np.array(value) for key, value in (RECORD | {"routed_experts": IDS}).items()}
    np.savez(tmp_path / "a.npz", **arrays)
    torch.save([{key: torch.tensor(value) for key, value in arrays.items()}], tmp_path / "a.pt")
    for name, load in [("a.npz", np.load), ("a.pt", torch.load)]:
        assert "give the records to parse_rollouts" in refusal(read_rollouts, tmp_path / name)
        assert content(*parse_rollouts(load(tmp_path / name))) == WANTED


def test_folders_with_other_files_or_with_prompts(tmp_path):
    (folder := tmp_path / "run" / "step").mkdir(parents=True)
    paths = [write_lines(folder / name, [RECORD]) for name in ("a.jsonl", "b.jsonl")]
    (folder / "notes.txt").write_text("Step 1")
    assert re.search(r"notes\.txt.*'run/\*\.jsonl'", refusal(read_rollouts, folder))
    assert "'run/**/*.jsonl'" in refusal(read_rollouts, tmp_path / "run/*.jsonl")
    for pattern in (folder / "*.jsonl", tmp_path / "run/**/*.jsonl"):
        assert list(map(content, read_rollouts(pattern))) == [WANTED] * 2
    assert "one by one" in refusal(read_rollouts, pattern, prompt_token_ids=PROMPT)
    assert content(*read_rollouts(paths[0], prompt_token_ids=PROMPT)) == WANTED


def test_saved_rollouts_are_unzipped_and_read_whole(tmp_path):
    save_rollouts(path := tmp_path / "step.safetensors", parse_rollouts(RECORD))
    assert "Pass no prompt or start" in refusal(read_rollouts, path, start=0)
    path.write_bytes(gzip.compress(path.read_bytes()))
    assert "gunzip" in refusal(read_rollouts, path)
    path.write_bytes(gzip.decompress(path.read_bytes()))
    assert content(*read_rollouts(path)) == WANTED
