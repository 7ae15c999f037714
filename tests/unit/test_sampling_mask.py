"""Sampling masks on their way from an engine's reply to a file."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import megatron_moe_ext as ext
from tests.support.data import DATA, MODELS
from tests.support.replies import write_lines

CAPTURE = DATA / "top_p" / "generate.response.json"
REPLY = json.loads(CAPTURE.read_text())
PROMPT = json.loads((DATA / "top_p" / "generate.request.json").read_text())["body"]["token_ids"]
SETS = [choice["sampling_mask"] for choice in REPLY["choices"]]
MASK, LOGPROBS = "output_token_sampling_mask", "output_token_sampling_logprobs"


def sets_of(sample):
    if (mask := sample.sampling_mask) is not None:
        return [ids.tolist() or None for ids in np.split(mask.token_ids, mask.offsets[1:-1])]


def test_vllms_reply_its_offline_output_its_stream_and_a_record():
    assert list(map(sets_of, ext.read_rollouts(CAPTURE, prompt_token_ids=PROMPT))) == SETS
    record = REPLY["choices"][0] | {"logprobs": None, "prompt_token_ids": PROMPT}
    output = SimpleNamespace(**record | {"sampling_mask": SimpleNamespace(token_ids=SETS[0])})
    request = SimpleNamespace(prompt_token_ids=PROMPT, outputs=[output])
    head = {"index": 0, "finish_reason": None, "token_ids": record["token_ids"][:2]}
    tail = record | {"token_ids": record["token_ids"][2:], "sampling_mask": SETS[0][2:]}
    chunks = [{"choices": [part]} for part in (head | {"sampling_mask": SETS[0][:2]}, tail)]
    for reply in (record, request, chunks):
        assert list(map(sets_of, ext.parse_rollouts(reply))) == SETS[:1]


def sglang(name="generate"):
    """A real reply, and made-up sets and log-probs for it."""
    reply = json.loads((DATA / "sglang" / f"{name}.response.json").read_text())
    meta = reply.get("choices", [reply])[0]["meta_info"]
    meta[MASK] = [[300, token] for _, token, _ in meta["output_token_logprobs"]]
    meta[LOGPROBS] = [-n / 8 for n in range(len(meta[MASK]))]
    return reply, meta


def read(reply):
    rollout = ext.parse_rollouts(reply, model=MODELS["glm4moe"])[0]
    return sets_of(rollout), rollout.logprobs.tolist()


@pytest.mark.parametrize("name", ["generate", "chat_n2"])
def test_sglangs_logprobs_are_those_over_the_sets(name):
    reply, meta = sglang(name)
    wanted = meta[MASK], meta[LOGPROBS]
    assert read(reply) == wanted
    meta[LOGPROBS] = [[-9.0, value] for value in meta[LOGPROBS]]  # sampling_logprobs_mode: support
    assert read(reply) == wanted
    meta[MASK][1] = [300, 301]
    with pytest.raises(ext.MoeExtError, match=r"reply.*lacks a sampled token"):
        read(reply)
    meta[f"{MASK}_flat_b64"] = ""
    with pytest.raises(ext.MoeExtError, match="return_flat_raw_sampling_mask"):
        read(reply)


@pytest.mark.parametrize("repeated", [0, 2])
def test_sglangs_streams_with_and_without_increments(repeated):
    reply, meta = sglang()

    def chunk(part, **more):
        lists = {key: meta[key][part] for key in (MASK, LOGPROBS, "output_token_logprobs")}
        return reply | {"output_ids": reply["output_ids"][part], "meta_info": meta | lists | more}

    head = chunk(slice(2), finish_reason=None, routed_experts=None, completion_tokens=2)
    assert read([head, chunk(slice(2 - repeated, None))]) == (meta[MASK], meta[LOGPROBS])


def test_a_set_without_its_token_names_the_record(tmp_path):
    spoilt = json.loads(CAPTURE.read_text())
    spoilt["choices"][1]["sampling_mask"][3] = [300]
    replies = [reply | {"prompt_token_ids": PROMPT} for reply in (REPLY, spoilt)]
    with pytest.raises(
        ext.MoeExtError, match=r"jsonl record 2.*choice 1.*token 3 lacks the sampled"
    ):
        list(ext.read_rollouts(write_lines(tmp_path / "step.jsonl", replies)))


@pytest.mark.parametrize(
    ("sets", "message"),
    [
        ([[2]], "1 sets for 2 generated"),
        ([[2], []], "at least the sampled token"),
        ([2, 3], "not a list of ids"),
        ("23", "not a list of ids"),
        ([[3], [2]], "token 0 lacks the sampled token, 2"),
        ([[2], [3, 0, 0]], "token 1 holds an id twice"),
        ([[2], [3, -1]], "no token id"),
        ([[2], [3.0]], "floats"),
    ],
)
def test_what_is_no_mask(sets, message):
    with pytest.raises(ext.MoeExtError, match=f"ours.*{message}"):
        ext.Sample([1, 2, 3], 1, name="ours", sampling_mask=sets)


@pytest.mark.parametrize("offsets", [[], [1, 2], [0, 1], [0, 3, 2]])
def test_offsets_must_cover_the_ids(offsets):
    with pytest.raises(ext.MoeExtError, match="must rise from 0"):
        ext.SamplingMask([2, 3], offsets)


def test_masks_are_stored_and_stitched(tmp_path):
    first, second, third = ext.parse_rollouts(REPLY, prompt_token_ids=PROMPT)[:3]
    partly = [None, *SETS[2][1:]]
    rollouts = [first, replace(second, sampling_mask=None), replace(third, sampling_mask=partly)]
    ext.save_rollouts(tmp_path / "saved", rollouts)
    found = ext.load_rollouts(tmp_path / "saved", samples=[2, 1, 0])
    assert list(map(sets_of, found)) == [partly, None, SETS[0]]
    assert sets_of(ext.stitch([first, second])) == SETS[1]
