"""What holds for every engine, and the replies of those that are built after their source."""

import base64
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import megatron_moe_ext as ext
from megatron_moe_ext.rollouts.routes import declared
from tests.support.replies import (
    SHAPE,
    b64,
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

PROMPT, TOKENS, LOGPROBS = [9, 8, 7, 6, 5], [4, 3, 2], [-0.5, -1.0, -1.5]
IDS = random_ids(np.random.default_rng(0), 7, 4, 4, 16)
IDS[:, 0] = 0
WANTED = expected(PROMPT, TOKENS, LOGPROBS, IDS)


def record(routes, tokens=TOKENS, reason=None):
    generated = {"token_ids": tokens, "logprobs": LOGPROBS[: len(tokens)]}
    return {"prompt_token_ids": PROMPT, **generated, "routed_experts": routes}


def vllm(routes, tokens=TOKENS, reason="stop"):
    return {"request_id": "r", "choices": [record(routes, tokens) | {"finish_reason": reason}]}


def offline(routes, tokens=TOKENS, reason="stop"):
    """With TensorRT-LLM's plain log-probs."""
    output = SimpleNamespace(**record(routes, tokens), finish_reason=reason)
    return SimpleNamespace(prompt_token_ids=PROMPT, outputs=[output], finished=True)


def sglang(routes, tokens=TOKENS, reason="stop", **more):
    scores = [[value, token, None] for value, token in zip(LOGPROBS, tokens, strict=False)]
    meta = {"routed_experts": routes, "output_token_logprobs": scores, **more}
    meta |= {"finish_reason": {"type": reason}, "completion_tokens": len(tokens)}
    return {"prompt_token_ids": PROMPT, "output_ids": tokens, "meta_info": meta}


def dynamo(routes, tokens=TOKENS, reason="stop"):
    data = {"prompt_token_ids": PROMPT, "completion_token_ids": tokens, "routed_experts": routes}
    data["completion_logprobs"] = LOGPROBS[: len(tokens)]
    choice = {"index": 0, "finish_reason": reason, "message": {"content": ""}}
    return {"id": "r", "choices": [choice], "nvext": {"engine_data": data}}


def base85(ids):
    data = base64.b85encode(ids.astype(np.int32).tobytes()).decode()
    return {"data": data, "shape": list(ids.shape)}


ENGINES = [
    (record, vllm_payload),
    (record, lambda ids: nemo_payload(nemo_rows(ids))),
    (vllm, vllm_payload),
    (vllm, base85),
    (offline, torch.tensor),
    (sglang, sglang_payload),
    (dynamo, sglang_payload),
    (dynamo, lambda ids: prime_payload(ids, len(IDS) - len(ids), "int32")),
]


def read(reply, **given):
    return [content(sample) for sample in ext.parse_rollouts(reply, model=SHAPE, **given)]


@pytest.mark.parametrize(("reply", "encode"), ENGINES)
@pytest.mark.parametrize("nothing", [None, ""])
def test_an_aborted_request_keeps_its_place(reply, encode, nothing):
    replies = [reply(encode(IDS)), reply(nothing, [], "abort"), reply(encode(IDS))]
    assert read(replies) == [WANTED, (PROMPT, len(PROMPT), [], None, None), WANTED]


def test_an_aborted_request_takes_its_own_prompt(tmp_path):
    whole, aborted = sglang(sglang_payload(IDS)), sglang("", [], "abort")
    del whole["prompt_token_ids"], aborted["prompt_token_ids"]
    path = write_lines(tmp_path / "a.jsonl", [aborted, whole])
    found = ext.read_rollouts(path, model=SHAPE, prompt_token_ids=[[1, 2], PROMPT])
    assert list(map(content, found)) == [([1, 2], 2, [], None, None), WANTED]
    assert read(aborted) == [([], 0, [], None, None)]


@pytest.mark.parametrize("reply", [vllm, offline, sglang, dynamo])
@pytest.mark.parametrize(("tokens", "reason"), [(TOKENS, "abort"), ([], "length")])
def test_no_other_request_may_lack_its_routes(reply, tokens, reason):
    with pytest.raises(ext.MoeExtError, match="it has no routes"):
        read(reply(None, tokens, reason))


@pytest.mark.parametrize(("reply", "encode"), ENGINES)
@pytest.mark.parametrize("slots", [None, ext.Placement([list(range(16))] * 3, num_ranks=2)])
def test_a_start_offset_is_declared(reply, encode, slots):
    [rollout] = ext.parse_rollouts(reply(encode(IDS[3:])), model=SHAPE, start=3, placement=slots)
    assert content(rollout) == expected(PROMPT, TOKENS, LOGPROBS, IDS[3:], 3)
    assert np.flatnonzero(declared(rollout.routes)).tolist() == [0, 1, 2]


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int32"])
def test_sglang_may_name_a_narrower_type(dtype):
    fields = {"routed_experts": b64(IDS.astype(dtype).tobytes()), "routed_experts_dtype": dtype}
    native = sglang(None, **fields)
    running = {"output_ids": [], "meta_info": {"finish_reason": None}}
    openai = {"choices": [record(None)], "sglext": fields}
    for reply in (native, [running, native], openai, record(None) | fields):
        assert read(reply) == [WANTED]


def test_dynamos_stream_and_several_choices():
    reply = dynamo(prime_payload(IDS))
    chunks = [
        {"id": "r", "choices": [{"index": 0, "delta": {}, "finish_reason": None}]},
        reply | {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]},
        {"id": "r", "choices": [], "nvext": {"timing": {}}},
    ]
    assert read(chunks) == [WANTED]
    with pytest.raises(ext.MoeExtError, match="Send n: 1"):
        read(reply | {"choices": reply["choices"] * 2})


def test_routes_in_an_unknown_place_are_named():
    extra = {"extra": [{"routed_experts": vllm_payload(IDS)}]}
    for reply in (vllm(None) | extra, extra):
        with pytest.raises(ext.MoeExtError, match=r"has a field extra\[0\]\.routed_experts\."):
            read(json.loads(json.dumps(reply)))
