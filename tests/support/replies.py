"""Engine payloads for tests, encoded and decoded without the package's own readers."""

import base64
import io
import json

import numpy as np

from megatron_moe_ext.models.shape import ModelShape
from megatron_moe_ext.rollouts.rollout import Rollout
from megatron_moe_ext.rollouts.routes import Routes

SHAPE = ModelShape(num_layers=4, moe_layers=(1, 2, 3), num_experts=16, topk=4)  # the test models'


def b64(data):
    return base64.b64encode(data).decode()


def npy_bytes(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def vllm_payload(ids):
    return b64(npy_bytes(np.asarray(ids)))


def sglang_payload(ids):
    return b64(np.asarray(ids, np.int32).tobytes())


def prime_payload(ids, start=0, dtype="uint8"):
    data = b64(np.asarray(ids, dtype).tobytes())
    return {"data": data, "shape": list(np.shape(ids)), "start": start, "dtype": dtype}


def nemo_rows(ids):
    """With the route that NeMo-RL makes up for the last token."""
    return np.concatenate([ids, np.indices((1, *np.shape(ids)[1:]))[2]])


def nemo_payload(rows, dtype="int8"):
    size = "x".join(map(str, np.shape(rows)))
    return f"nrlre1:{dtype}:{size}:{b64(np.asarray(rows, dtype).tobytes())}"


def decoded(payload):
    return np.load(io.BytesIO(base64.b64decode(payload)))


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_lines(path, values):
    path.write_text("".join(json.dumps(value) + "\n" for value in values))
    return path


def write_events(path, *streams):
    events = [line for chunks in streams for line in [*map(json.dumps, chunks), "[DONE]"]]
    path.write_text("".join(f"data: {event}\n\n" for event in events))
    return path


def random_ids(rng, rows, layers, topk, experts):
    """`[rows, layers, topk]` with no id repeated in a cell."""
    return rng.random((rows, layers, experts)).argsort(axis=2)[..., :topk]


def rollout_of(ids, tokens=None, prompt_length=1, logprobs=None, reward=None):
    """A rollout with one token more than `ids` has rows."""
    tokens = np.arange(len(ids) + 1) if tokens is None else tokens
    return Rollout(tokens, prompt_length, logprobs, Routes(ids, num_tokens=len(tokens)), reward)


def content(rollout):
    """All that a rollout holds, as plain values."""
    logprobs = None if rollout.logprobs is None else rollout.logprobs.tolist()
    ids = rollout.routes and rollout.routes.expert_ids.tolist()
    return rollout.token_ids.tolist(), rollout.prompt_length, logprobs, ids, rollout.reward


def expected(prompt, generated, logprobs, ids, start=0, reward=None):
    """The `content` of a rollout whose rows `ids` begin at token `start`."""
    gap = np.full(np.shape(ids)[1:], -1).tolist()
    rows = [gap] * start + np.asarray(ids).tolist() + [gap]
    return prompt + generated, len(prompt), logprobs, rows, reward
