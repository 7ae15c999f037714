"""The payloads of prime-rl's and NeMo-RL's servers, built after their source."""

import numpy as np
import pytest

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.rollouts.readers.read import parse_rollouts
from megatron_moe_ext.rollouts.routes import Routes
from tests.support.replies import (
    content,
    expected,
    nemo_payload,
    nemo_rows,
    prime_payload,
    random_ids,
)

PROMPT, TOKENS, LOGPROBS = [9, 8, 7, 6, 5], [4, 3, 2], [-0.5, -1.0, -1.5]
IDS = random_ids(np.random.default_rng(0), 7, 3, 4, 128)


def prime_reply(payload):
    choice = {"index": 0, "finish_reason": "stop", "token_ids": TOKENS, "routed_experts": payload}
    return {"request_id": "r", "prompt_token_ids": PROMPT, "choices": [choice]}


def nemo_message(payload):
    generated = {"generation_token_ids": TOKENS, "generation_log_probs": LOGPROBS}
    return {"prompt_token_ids": PROMPT, **generated, "routed_experts": payload}


@pytest.mark.parametrize(
    ("ids", "start", "dtype"),
    [(IDS + 128, 0, "uint8"), (IDS[3:], 3, "uint8"), (IDS * 4, 0, "uint16")],
)
def test_prime_rl(ids, start, dtype):
    payload, wanted = prime_payload(ids, start, dtype), expected(PROMPT, TOKENS, None, ids, start)
    for given in ({}, {"start": start}):
        assert content(*parse_rollouts(prime_reply(payload), **given)) == wanted
        assert Routes.from_vllm(payload, num_tokens=8, **given).expert_ids.tolist() == wanted[3]


def test_prime_rl_before_it_sent_the_offset_and_type():
    payload = {key: prime_payload(IDS + 128)[key] for key in ("data", "shape")}
    assert Routes.from_vllm(payload, num_tokens=8) == Routes(IDS + 128, num_tokens=8)


def test_prime_rls_own_offset_is_not_overridden():
    payload = prime_payload(IDS[2:], start=3)
    with pytest.raises(MoeExtError, match="start offset is 3, not 2"):
        parse_rollouts(prime_reply(payload), start=2)
    with pytest.raises(MoeExtError, match="start offset is 3, not 2"):
        Routes.from_vllm(payload, num_tokens=8, start=2)


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "lists"])
def test_nemo_rls_made_up_last_route_is_not_replayed(dtype):
    ids = IDS.copy()
    ids[6] = -1  # its mark for a route that the engine lost
    payload = nemo_rows(ids).tolist() if dtype == "lists" else nemo_payload(nemo_rows(ids), dtype)
    chat = {"choices": [{"index": 0, "finish_reason": "stop", "message": nemo_message(payload)}]}
    found = parse_rollouts([chat, nemo_message(payload)])
    assert list(map(content, found)) == [expected(PROMPT, TOKENS, LOGPROBS, ids)] * 2


def test_a_bare_nemo_rl_string():
    assert nemo_payload(IDS).startswith("nrlre1:int8:7x3x4:")
    assert Routes.from_vllm(nemo_payload(IDS), num_tokens=8) == Routes(IDS, num_tokens=8)
    assert Routes.from_vllm(nemo_payload(IDS), num_tokens=7) == Routes(IDS[:6], num_tokens=7)
    with pytest.raises(MoeExtError, match="7 rows, but 9 tokens"):
        Routes.from_vllm(nemo_payload(nemo_rows(IDS)), num_tokens=9)


@pytest.mark.parametrize(
    ("payload", "message"),
    [
        (prime_payload(IDS) | {"dtype": "uint16"}, "84 bytes cannot be read as uint16"),
        (prime_payload(IDS) | {"dtype": "object"}, "as object ids"),
        (prime_payload(IDS) | {"shape": [84]}, "Give .rows, layers, topk"),
        (prime_payload(IDS) | {"shape": None}, "not prime-rl's"),
        (nemo_payload(IDS)[:-4], "was cut"),
        (nemo_payload(IDS).replace("nrlre1", "nrlre2"), "starts with 'nrlre2"),
        (nemo_payload(IDS, "float32"), "holds floats"),
        ("other:int8:7x3x4:AAAA", "not valid base64"),
    ],
    ids=range(8),
)
def test_bad_payloads(payload, message):
    with pytest.raises(MoeExtError, match=f"^reply: .*{message}") as error:
        parse_rollouts(nemo_message(payload))
    assert len(str(error.value)) < 2000
