"""Replies with the fields that SGLang 0.5.7 and 1.0.1 and Megatron-Core 0.21 give them.

They follow the engines' source and hold routes from vLLM. None is a live capture.
"""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.rollouts.readers.read import parse_rollouts, read_rollouts
from megatron_moe_ext.rollouts.rollout import stitch
from tests.support.data import MODELS, rollouts_file
from tests.support.replies import (
    SHAPE,
    content,
    decoded,
    expected,
    records,
    sglang_payload,
    write_events,
    write_lines,
)

RECORD = records(rollouts_file("glm4moe", "fp32"))[1]
PROMPT, TOKENS, LOGPROBS = RECORD["prompt_token_ids"], RECORD["token_ids"], RECORD["logprobs"]
IDS = decoded(RECORD["routed_experts"])
P, G = len(PROMPT), len(TOKENS)
PAYLOAD, WANTED = sglang_payload(IDS), expected(PROMPT, TOKENS, LOGPROBS, IDS)


def parsed(reply, **given):
    return [content(rollout) for rollout in parse_rollouts(reply, model=SHAPE, **given)]


def native(done=G, first_token=0, first_logprob=0, **meta):
    """A /generate reply after `done` tokens."""
    scores = [[value, token, None] for value, token in zip(LOGPROBS, TOKENS, strict=True)]
    info = {"id": "a", "finish_reason": None, "prompt_tokens": P, "completion_tokens": done}
    info["output_token_logprobs"] = scores[first_logprob:done]
    if done == G:
        info |= {"finish_reason": {"type": "length", "length": G}, "routed_experts": PAYLOAD}
    return {"text": "", "output_ids": TOKENS[first_token:done], "meta_info": info | meta}


def test_native_reply(tmp_path):
    assert parsed(native(), prompt_token_ids=PROMPT) == [WANTED]
    batch = [native() | {"prompt_token_ids": PROMPT}] * 2
    path = write_lines(tmp_path / "batches.jsonl", [batch, batch])
    assert [content(r) for r in read_rollouts(path, model=MODELS["glm4moe"])] == [WANTED] * 4
    with pytest.raises(MoeExtError, match=r"record 1 .*no shape, pass the model"):
        list(read_rollouts(path))
    with pytest.raises(MoeExtError, match="return_prompt_token_ids: true"):
        parsed(native())


@pytest.mark.parametrize(("new_tokens", "new_logprobs"), [(0, 0), (1, 0), (1, 1)])
def test_native_streams_of_totals_or_increments(tmp_path, new_tokens, new_logprobs):
    stream = [native(n + 1, n * new_tokens, n * new_logprobs) for n in range(G)]
    stream[0]["meta_info"]["routed_experts"] = None
    path = write_events(tmp_path / "stream.sse", stream)
    [rollout] = read_rollouts(path, model=SHAPE, prompt_token_ids=PROMPT)
    assert content(rollout) == WANTED


@pytest.mark.parametrize(("start", "row"), [(3, 3), (-1, P - 1), (P, P)])
def test_start_offset(start, row):
    reply = native(routed_experts=sglang_payload(IDS[row:]))
    wanted = [expected(PROMPT, TOKENS, LOGPROBS, IDS[row:], row)]
    assert parsed(reply, prompt_token_ids=PROMPT, start=start) == wanted
    assert parsed(reply | {"routed_experts_start_len": start}, prompt_token_ids=PROMPT) == wanted


def test_prefill_and_decode_servers_stitch():
    given = {"model": SHAPE, "prompt_token_ids": PROMPT}
    prefill = native(1, routed_experts=sglang_payload(IDS[:P]), finish_reason={"type": "length"})
    decode = native(routed_experts=sglang_payload(IDS[P:]))
    turns = parse_rollouts(prefill, **given) + parse_rollouts(decode, start=P, **given)
    assert content(stitch(turns)) == WANTED


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (native(routed_experts=None), "--enable-return-routed-experts and send return_routed_exp"),
        (native(routed_experts=sglang_payload(IDS[:1, 1:])), "counts all layers"),
        (native(routed_experts=sglang_payload(np.r_[IDS, IDS[:2]])), "EOS included"),
        (native(first_token=1), "not about the tokens in output_ids"),
        ({"object": "error", "message": "Too long.", "code": 400}, "an error: Too long"),
    ],
)
def test_native_replies_that_cannot_be_used(reply, message):
    with pytest.raises(MoeExtError, match=message):
        parsed(reply, prompt_token_ids=PROMPT)


def openai(*choices, usage=None, request="a", **sglext):
    ended = {"finish_reason": "length", "matched_stop": None}
    choices = [{"index": n, **ended, **choice} for n, choice in enumerate(choices)]
    return {"id": request, "choices": choices, "usage": usage} | (
        {"sglext": sglext} if sglext else {}
    )


USAGE = {"prompt_tokens": P, "completion_tokens": G}
COMPLETION = {
    "logprobs": {"token_logprobs": LOGPROBS},
    "token_ids": TOKENS,
    "prompt_token_ids": PROMPT,
}
CHAT = {"message": {"content": ""}, "logprobs": {"content": [{"logprob": x} for x in LOGPROBS]}}
CHAT_WITH_IDS = CHAT | {"prompt_token_ids": PROMPT, "response_token_ids": TOKENS}


@pytest.mark.parametrize(
    "reply",
    [
        openai(COMPLETION, usage=USAGE, routed_experts=PAYLOAD),
        openai(CHAT_WITH_IDS, usage=USAGE, routed_experts=PAYLOAD),
        openai(CHAT, usage=USAGE, routed_experts=PAYLOAD, input_ids=PROMPT, output_ids=[TOKENS]),
        openai(*[CHAT_WITH_IDS | {"meta_info": native()["meta_info"]}] * 2, usage=USAGE),
    ],
    ids=["completions", "chat", "ids in sglext", "meta_info"],
)
def test_openai_replies(reply):
    client_object = json.loads(json.dumps(reply), object_hook=lambda d: SimpleNamespace(**d))
    assert parsed(reply) == parsed(client_object) == [WANTED] * len(reply["choices"])


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (openai(COMPLETION, COMPLETION, usage=USAGE, routed_experts=PAYLOAD), "return_meta_info"),
        (openai(COMPLETION, usage=USAGE), "return_routed_experts: true"),
        (openai(CHAT, usage=USAGE, routed_experts=PAYLOAD), "return_token_ids: true"),
    ],
)
def test_openai_replies_that_cannot_be_used(reply, message):
    with pytest.raises(MoeExtError, match=message):
        parsed(reply)


def completion_chunks():
    parts = [
        {"token_ids": [token], "logprobs": {"token_logprobs": [value]}, "finish_reason": None}
        for token, value in zip(TOKENS, LOGPROBS, strict=True)
    ]
    parts[0]["prompt_token_ids"], parts[-1]["finish_reason"] = PROMPT, "length"
    return [openai(part) for part in parts]


@pytest.mark.parametrize("hidden_states", [False, True])
def test_completions_stream(hidden_states):
    between = [openai({"hidden_states": [0.5], "finish_reason": None})] * hidden_states
    stream = [*completion_chunks(), *between, openai(routed_experts=PAYLOAD), openai(usage=USAGE)]
    assert parsed(stream * 2) == [WANTED] * 2


def test_a_stream_does_not_take_the_routes_of_another_request():
    with pytest.raises(MoeExtError, match="has no routes"):
        parsed([*completion_chunks(), openai(request="b", routed_experts=PAYLOAD)])


def test_chat_stream_with_a_named_event_for_the_ids(tmp_path):
    parts = [{"logprobs": {"content": [{"logprob": value}]}} for value in LOGPROBS]
    stream = [openai({"delta": {"content": "x"}, "finish_reason": None} | part) for part in parts]
    stream += [openai({"delta": {}}), openai(routed_experts=PAYLOAD)]
    text = ": keep-alive\n\n" + "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in stream)
    ids = json.dumps(openai(input_ids=PROMPT, output_ids=[TOKENS]))
    (tmp_path / "chat.sse").write_text(f"{text}event: sglext_ids\ndata: {ids}\n\ndata: [DONE]\n\n")
    assert [content(r) for r in read_rollouts(tmp_path / "chat.sse", model=SHAPE)] == [WANTED]


MOE_ONLY = IDS[:, 1:].astype(np.int16)
TAGGED = ["ndarray", {"data": MOE_ONLY.tolist(), "dtype": "int16"}]
BINARY_PROMPT = (
    "tensor",
    {"dtype": "torch.int64", "shape": [P], "data": np.int64(PROMPT).tobytes()},
)
SERVED = {"prompt_token_ids": PROMPT, "generation_token_ids": TOKENS}
SERVED["generation_log_probs"] = LOGPROBS


def megatron_request(prompt, indices):
    fields = {"generated_tokens": TOKENS, "generated_log_probs": LOGPROBS}
    return {"prompt_tokens": prompt, "routing_indices": indices, **fields}


def megatron_reply(choice, indices=TAGGED):
    # The server means to cut the second field to the prompt, and sends all the rows.
    routes = {"moe_topk_indices": indices, "prompt_moe_topk_indices": indices} if indices else {}
    return {"choices": [{"index": 0, "finish_reason": "length", **choice, **routes}]}


@pytest.mark.parametrize(
    "reply",
    [
        SimpleNamespace(**megatron_request(torch.tensor(PROMPT), MOE_ONLY)),
        SimpleNamespace(**megatron_request(torch.tensor(PROMPT), torch.from_numpy(MOE_ONLY))),
        megatron_request(BINARY_PROMPT, tuple(TAGGED)),
        megatron_request(["tensor", PROMPT], ["tensor", MOE_ONLY.tolist()]),
        megatron_reply(SERVED | {"logprobs": {"token_logprobs": [None, *LOGPROBS]}}),
        megatron_reply({"message": SERVED, "logprobs": None}),
    ],
    ids=["request", "0.17 request", "serialised", "serialised lists", "completions", "chat"],
)
def test_megatron(reply):
    assert parsed(reply) == [expected(PROMPT, TOKENS, LOGPROBS, MOE_ONLY)]


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (megatron_request(PROMPT, None), "moe_enable_routing_replay"),
        (megatron_reply(SERVED, None), "moe_enable_routing_replay"),
        (megatron_request(None, TAGGED), "return_prompt_tokens"),
        (megatron_reply({"message": {"content": ""}}), "return_tokenized_data: true"),
        (megatron_request(PROMPT, MOE_ONLY[:, :2]), "routes for 2 layers"),
        (megatron_request(("tensor", BINARY_PROMPT[1] | {"shape": [2]}), TAGGED), "into shape"),
    ],
)
def test_megatron_replies_that_cannot_be_used(reply, message):
    with pytest.raises(MoeExtError, match=message):
        parsed(reply)
