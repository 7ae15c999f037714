"""vLLM's replies. The files are live captures; those of 0.21 are built after its source."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.placement.placement import Placement
from megatron_moe_ext.rollouts.readers.read import parse_rollouts, read_rollouts
from megatron_moe_ext.rollouts.store import save_rollouts
from tests.support.data import DATA, DEMO, MODELS, rollouts_file
from tests.support.replies import SHAPE, content, decoded, expected, records, write_events

HTTP = DATA / "http"
READ = [
    "chat", "completions", "completions_echo_max_tokens_0", "completions_n2",
    "completions_prefix_hit", "completions_turn2", "generate", "generate_n2", "generate_start",
]  # fmt: skip
REFUSED = {
    "chat_stream": "send stream: false",
    "completions_stream": "send stream: false",
    "completions_default_no_token_ids": "Send return_token_ids: true",
    "completions_start_too_large": "error: routed_experts_prompt_start must be between",
}
RECORD = records(rollouts_file("qwen3moe_dense0", "fp32"))[1]
PROMPT, TOKENS, LOGPROBS = RECORD["prompt_token_ids"], RECORD["token_ids"], RECORD["logprobs"]
IDS = decoded(RECORD["routed_experts"])


def response(name):
    [path] = HTTP.glob(f"{name}.response.*")
    return path


def reply(name):
    return json.loads(response(name).read_text())


def request(name):
    return json.loads((HTTP / f"{name}.request.json").read_text())["body"]


def chunks(name):
    lines = response(name).read_text().split("\n\n")
    return [json.loads(line.removeprefix("data: ")) for line in lines if "{" in line]


def contents(rollouts):
    return [content(rollout) for rollout in rollouts]


def test_every_capture_has_a_test():
    names = {path.name.split(".")[0] for path in HTTP.iterdir()}
    assert names == {*READ, *REFUSED, "generate_stream"}


@pytest.mark.parametrize("name", READ)
def test_captured_replies_are_read_exactly(name):
    body, sent = reply(name), request(name)
    start = sent.get("sampling_params", sent).get("routed_experts_prompt_start", 0)
    prompt = sent.get("token_ids") or sent.get("prompt") or body["prompt_token_ids"]
    wanted = []
    for choice in body["choices"]:
        block = choice["logprobs"]
        scores = block and (block.get("token_logprobs") or [e["logprob"] for e in block["content"]])
        ids = decoded(choice["routed_experts"])
        wanted.append(expected(prompt, choice["token_ids"], scores, ids, start))
    given = {"prompt_token_ids": sent.get("token_ids"), "start": start or None}
    assert contents(read_rollouts(response(name), **given)) == wanted
    assert contents(parse_rollouts(body, model=SHAPE, **given)) == wanted


@pytest.mark.parametrize("name", REFUSED)
def test_captures_without_routes_or_tokens_name_the_field_to_change(name):
    with pytest.raises(MoeExtError, match=rf"{name}\.response.* record 1.*{REFUSED[name]}"):
        list(read_rollouts(response(name)))


def test_what_only_the_request_knows_is_asked_for():
    with pytest.raises(MoeExtError, match=r"lacks the prompt's tokens.*prompt_token_ids="):
        parse_rollouts(reply("generate"))
    with pytest.raises(MoeExtError, match=r"17 rows, .* need 98.*routed_experts_prompt_start"):
        parse_rollouts(reply("completions_turn2"))
    with pytest.raises(MoeExtError, match="its prompt differs"):
        parse_rollouts(reply("chat"), prompt_token_ids=[1, 2])


def test_the_token_stream_equals_the_whole_reply(tmp_path):
    prompt, stream = request("generate")["token_ids"], chunks("generate_stream")
    [whole] = contents(parse_rollouts(reply("generate"), prompt_token_ids=prompt))
    assert contents(read_rollouts(response("generate_stream"), prompt_token_ids=prompt)) == [whole]
    assert contents(parse_rollouts(iter(stream), prompt_token_ids=np.array(prompt))) == [whole]
    twice = write_events(tmp_path / "two.sse", stream, stream)
    assert contents(read_rollouts(twice, prompt_token_ids=[prompt, prompt])) == [whole, whole]


@pytest.mark.parametrize(("lost", "message"), [(-1, "no last chunk"), (3, "have 22 rows")])
def test_a_stream_that_lost_a_chunk_is_refused(lost, message):
    stream = chunks("generate_stream")
    del stream[lost]
    with pytest.raises(MoeExtError, match=message):
        parse_rollouts(stream, prompt_token_ids=request("generate")["token_ids"])


def test_interleaved_choices_of_a_stream():
    body, prompt = reply("generate_n2"), request("generate_n2")["token_ids"]
    stream = []
    for n in range(12):
        for choice in reversed(body["choices"]):
            part = choice | {"token_ids": choice["token_ids"][n : n + 1]}
            part["logprobs"] = {"content": choice["logprobs"]["content"][n : n + 1]}
            if n < 11:
                part |= {"finish_reason": None, "routed_experts": None}
            stream.append({"request_id": "r", "choices": [part], "usage": None})
    stream.append({"request_id": "r", "choices": [], "usage": {"total_tokens": 35}})
    found, wanted = (parse_rollouts(r, prompt_token_ids=prompt) for r in (stream, body))
    assert contents(found) == contents(wanted)


def test_batched_prompts():
    parts = [reply("completions"), reply("completions_n2")]
    batch = parts[0] | {"choices": parts[0]["choices"] + parts[1]["choices"]}
    assert contents(parse_rollouts(batch)) == contents(parse_rollouts(parts))
    assert [rollout.prompt_length for rollout in parse_rollouts(batch)] == [70, 10, 10]


def test_echoed_prompt_logprobs_are_left_out():
    body = reply("completions")
    wanted = contents(parse_rollouts(body))
    body["choices"][0]["logprobs"]["token_logprobs"][:0] = [None] + [-1.0] * 69
    assert contents(parse_rollouts(body)) == wanted


@pytest.mark.parametrize(
    ("count", "message"),
    [(None, "one prompt was passed"), (1, "only 1 prompts"), (3, "3 prompts were passed for 2")],
)
def test_prompts_must_match_the_replies(count, message):
    prompt = request("generate")["token_ids"]
    given = prompt if count is None else [prompt] * count
    with pytest.raises(MoeExtError, match=message):
        parse_rollouts([reply("generate")] * 2, prompt_token_ids=given)


@pytest.mark.parametrize(
    "path", sorted([*DEMO.glob("*.jsonl"), *DATA.glob("rollouts/*.jsonl")]), ids=lambda p: p.name
)
def test_rollout_files_are_read_exactly(path):
    wanted = [
        expected(
            *(record[key] for key in ("prompt_token_ids", "token_ids", "logprobs")),
            decoded(record["routed_experts"]),
            record.get("routed_experts_prompt_start", 0),
            record.get("reward"),
        )
        for record in records(path)
    ]
    model = MODELS.get(path.name.split(".")[0])
    assert wanted and contents(read_rollouts(path, model=model)) == wanted


def offline(ids, prompt_ids=None, finished=True):
    """A RequestOutput with two choices. Each log-prob table also lists a likelier token."""
    tables = [
        {999: SimpleNamespace(logprob=-0.1), token: SimpleNamespace(logprob=value)}
        for token, value in zip(TOKENS, LOGPROBS, strict=True)
    ]
    choice = SimpleNamespace(token_ids=tuple(TOKENS), logprobs=tables, routed_experts=ids)
    fields = {} if prompt_ids is None else {"prompt_routed_experts": prompt_ids}
    return SimpleNamespace(
        prompt_token_ids=PROMPT, outputs=[choice, choice], finished=finished, **fields
    )


@pytest.mark.parametrize("dtype", [np.int32, np.uint8])  # up to 0.20, and from 0.22
def test_offline_outputs(dtype):
    output, wanted = offline(IDS.astype(dtype)), expected(PROMPT, TOKENS, LOGPROBS, IDS)
    assert contents(parse_rollouts([output, output])) == [wanted] * 4
    text = json.dumps(output, default=lambda x: x.tolist() if hasattr(x, "tolist") else vars(x))
    assert contents(parse_rollouts(json.loads(text))) == [wanted] * 2


def test_offline_outputs_that_cannot_be_used():
    with pytest.raises(MoeExtError, match="enable_return_routed_experts=True"):
        parse_rollouts(offline(None))
    with pytest.raises(MoeExtError, match="not finished"):
        parse_rollouts(offline(IDS, finished=False))


def test_a_server_without_the_flag():
    for name in ("chat", "generate_n2"):
        body = reply(name)
        for choice in body["choices"]:
            choice["routed_experts"] = None
        with pytest.raises(MoeExtError, match="Start vLLM with --enable-return-routed-experts"):
            parse_rollouts(body)


def split_reply(ids, prompts=(PROMPT,), tokens=TOKENS):
    tail = ids[len(PROMPT) :].tolist() or None
    choices = [
        {"index": n, "prompt_token_ids": prompt, "token_ids": tokens, "routed_experts": tail}
        for n, prompt in enumerate(prompts)
    ]
    return {"choices": choices, "prompt_routed_experts": ids[: len(PROMPT)].tolist()}


@pytest.mark.parametrize("model", [None, SHAPE])
@pytest.mark.parametrize("ids", [IDS[:, 1:], np.roll(IDS, -1, axis=1)], ids=["qwen", "deepseek"])
def test_split_fields_of_0_21_give_the_moe_layers(ids, model):
    head, tail = np.split(ids.astype(np.int16), [len(PROMPT)])
    found = parse_rollouts(offline(tail, head), model=model)
    assert contents(found) == [expected(PROMPT, TOKENS, LOGPROBS, IDS[:, 1:])] * 2
    found = parse_rollouts(split_reply(ids, [PROMPT, list(PROMPT)]), model=model)
    assert contents(found) == [expected(PROMPT, TOKENS, None, IDS[:, 1:])] * 2


def test_split_fields_with_one_token_or_with_mtp():
    ids = IDS[:, 1:]
    [one] = parse_rollouts(split_reply(ids[: len(PROMPT)], tokens=TOKENS[:1]))
    assert content(one) == expected(PROMPT, TOKENS[:1], None, ids[: len(PROMPT)])
    [mtp] = parse_rollouts(split_reply(ids, tokens=TOKENS[:-1]))
    assert mtp.routes.expert_ids.tolist() == ids.tolist()


def test_split_fields_that_do_not_fit():
    with pytest.raises(MoeExtError, match="stop string or abort"):
        parse_rollouts(split_reply(IDS[:-2, 1:]))
    with pytest.raises(MoeExtError, match="one prompt per request"):
        parse_rollouts(split_reply(IDS[:, 1:], [PROMPT, PROMPT[::-1]]))


def test_split_fields_joined_by_the_user_are_refused(tmp_path):
    joined = RECORD | {"routed_experts": np.roll(IDS, -1, axis=1)}
    with pytest.raises(MoeExtError, match="reply 1: the MoE layers come first"):
        parse_rollouts([RECORD, joined], model=SHAPE)
    save_rollouts(tmp_path / "saved", parse_rollouts(joined))
    with pytest.raises(MoeExtError, match="the MoE layers come first"):
        list(read_rollouts(tmp_path / "saved", model=SHAPE))
    [right] = parse_rollouts(
        RECORD | {"routed_experts": joined["routed_experts"][:, :3]}, model=SHAPE
    )
    assert content(right) == expected(PROMPT, TOKENS, LOGPROBS, IDS[:, 1:])


def test_physical_ids_with_redundant_slots():
    rng = np.random.default_rng(0)
    table = np.stack([np.r_[rng.choice(16, 4), rng.permutation(16)] for _ in range(3)])
    physical = IDS.copy()
    for layer, row in zip((1, 2, 3), table, strict=True):
        physical[:, layer] = 4 + row[4:].argsort()[IDS[:, layer]]
    record = RECORD | {"routed_experts": physical}
    with pytest.raises(MoeExtError, match="physical slots"):
        parse_rollouts(record, model=SHAPE)
    found = parse_rollouts(record, model=SHAPE, placement=Placement(table, num_ranks=2))
    assert contents(found) == [expected(PROMPT, TOKENS, LOGPROBS, IDS)]
