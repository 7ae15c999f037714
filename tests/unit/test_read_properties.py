"""A payload that is cut, reordered or retyped gives the right ids or our error, never other ids.

Ids that are moved or changed inside a payload whose sizes still hold are another sound payload,
which only the model's weights can tell apart. So the damage here leaves the ids themselves alone.
"""

import json
import random

import numpy as np
import pytest

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.models.shape import ModelShape
from megatron_moe_ext.rollouts.readers.read import parse_rollouts
from tests.support.replies import (
    SHAPE,
    b64,
    nemo_payload,
    nemo_rows,
    prime_payload,
    random_ids,
    sglang_payload,
    vllm_payload,
)
from tests.unit import test_read_sglang_megatron as sglang

TYPES = ["uint8", "int16", "uint16", ">i2", "int32", "int64", "float32", "float64", "U3"]
ENCODERS = {
    "array": lambda ids, start: ids,
    "lists": lambda ids, start: ids.tolist(),
    "vllm": lambda ids, start: vllm_payload(ids),
    "sglang": lambda ids, start: b64(ids.tobytes()),
    "megatron": lambda ids, start: ["ndarray", {"data": ids.tolist(), "dtype": ids.dtype.name}],
    "prime-rl": lambda ids, start: prime_payload(ids, start, ids.dtype.name),
    "nemo-rl": lambda ids, start: nemo_payload(nemo_rows(ids), ids.dtype.name),
}


def cut_rows(ids, encode, rng):
    count = rng.randint(1, 3)
    longer = np.concatenate([ids, ids[:count]])
    return encode(rng.choice([ids[count:], ids[:-count], longer, ids[:, 2:], ids[..., 1:]]))


def cut_bytes(ids, encode, rng):
    def cut(value):
        if isinstance(value, dict):
            return value | {"data": cut(value["data"])}
        at, count = rng.randrange(len(value)), rng.choice([1, 4, 16, 80, 160, len(value)])
        if isinstance(value, np.ndarray):
            return value.ravel()[count:]
        return value[:at] + value[at + count :]

    return cut(encode(ids))


def reorder_axes(ids, encode, rng):
    return encode(ids.transpose(rng.sample(range(3), 3)))


def reorder_keys(ids, encode, rng):
    payload = encode(np.asfortranarray(ids))
    if isinstance(payload, dict):
        return dict(rng.sample(list(payload.items()), len(payload)))
    return payload[::-1] if isinstance(payload, str) else payload


def retype_ids(ids, encode, rng):
    return encode(ids.astype(rng.choice(TYPES[:-1])))


def retype_label(ids, encode, rng):
    payload, label = encode(ids), rng.choice(TYPES)
    if isinstance(payload, dict):
        key = rng.choice(list(payload))
        return payload | {key: rng.choice([label, str(payload[key]), [payload[key]], 1.0, True])}
    if isinstance(payload, str):
        changed = [payload.replace("int32", label), payload.encode(), json.dumps(payload)]
        return rng.choice([*changed, [payload], b64(payload.encode())])
    return np.array(payload, label) if isinstance(payload, np.ndarray) else json.dumps(payload)


@pytest.mark.parametrize("encoding", ENCODERS)
def test_damaged_payloads(encoding):
    rng, outcomes = random.Random(encoding), set()
    damages = [cut_rows, cut_bytes, reorder_keys, retype_ids, retype_label]
    damages += [reorder_axes] * (encoding != "sglang")  # whose bytes have no axes
    for case in range(600):
        shape = ModelShape(5, (1, 2, 3, 4), rng.choice([8, 256]), rng.choice([2, 3]))
        prompt, generated = rng.randint(1, 9), rng.randint(8, 12)
        start = rng.randint(0, prompt) * (encoding != "nemo-rl")
        rows = prompt + generated - 1 - start
        ids = random_ids(np.random.default_rng(case), rows, 5, shape.topk, shape.num_experts)
        ids[:, 0] = 0
        gap = np.full((1, *ids.shape[1:]), -1).tolist()
        damage = rng.choice(damages)
        payload = damage(ids.astype("<i4"), lambda x, s=start: ENCODERS[encoding](x, s), rng)
        record = {"prompt_token_ids": [1] * prompt, "token_ids": [2] * generated}
        try:
            [found] = parse_rollouts(record | {"routed_experts": payload}, model=shape, start=start)
        except MoeExtError as error:
            assert str(error).startswith("reply") and len(str(error)) < 2000
            outcomes.add("refused")
        else:
            wanted = gap * start + ids.tolist() + gap
            assert found.routes.expert_ids.tolist() == wanted, (case, damage.__name__)
            outcomes.add("read")
    assert outcomes == {"read", "refused"}


def sglang_stream(request, ids):
    chunks = [*sglang.completion_chunks(), sglang.openai(routed_experts=sglang_payload(ids))]
    for number, chunk in enumerate(chunks):
        chunk["id"] = request
        if number == 0:
            chunk["choices"][0]["prompt_token_ids"] = [request] * sglang.P
    return chunks


def native_stream(request, ids):
    done = [1, sglang.G // 2, sglang.G]
    chunks = [sglang.native(n, id=request) for n in done]
    chunks[-1]["meta_info"]["routed_experts"] = sglang_payload(ids)
    return [chunk | {"prompt_token_ids": [request] * sglang.P} for chunk in chunks]


def vllm_stream(request, ids):
    fields = {"request_id": request, "prompt_token_ids": [request] * sglang.P, "usage": None}
    parts = [{"index": 0, "token_ids": [t], "finish_reason": None} for t in sglang.TOKENS]
    parts[-1] |= {"finish_reason": "length", "routed_experts": vllm_payload(ids)}
    return [fields | {"choices": [part]} for part in parts]


@pytest.mark.parametrize("stream", [sglang_stream, native_stream, vllm_stream])
def test_lost_repeated_and_reordered_chunks_give_no_request_anothers_routes(stream):
    rng, outcomes = random.Random(0), set()
    routes = {1: sglang.IDS, 2: sglang.IDS[::-1]}  # a request's prompt repeats its number
    whole = [chunk for request, ids in routes.items() for chunk in stream(request, ids)]
    ends = [0, len(whole) // 2 - 2, len(whole) // 2 - 1, len(whole) // 2, -2, -1]
    for _ in range(150):
        chunks = list(whole)
        a, b = (rng.choice([*ends, rng.randrange(len(whole))]) for _ in range(2))
        match rng.choice(["swap", "move", "lose", "repeat"]):
            case "swap":
                chunks[a], chunks[b] = chunks[b], chunks[a]
            case "move":
                chunks.insert(b, chunks.pop(a))
            case "lose":
                del chunks[a]
            case "repeat":
                chunks.insert(b, chunks[a])
        try:
            found = parse_rollouts(chunks, model=SHAPE)
        except MoeExtError:
            outcomes.add("refused")
            continue
        for rollout in found:
            assert rollout.routes.expert_ids[:-1].tolist() == routes[rollout.token_ids[0]].tolist()
            outcomes.add("read")
    assert outcomes == {"read", "refused"}
