"""Replies of a running SGLang, against transformers on the same checkpoint."""

import json

import numpy as np
import pytest
import torch

import megatron_moe_ext as ext
from tests.support import data

MODEL, FOLDER = data.MODELS["glm4moe"], data.DATA / "sglang"
REFUSED = {
    "generate_no_routes": "send return_routed_experts: true",
    "generate_start_too_large": "routed_experts_start_len=11 is higher",
    "completions_n2": "only one of several choices",
}
NAMES = sorted(path.name.split(".")[0] for path in FOLDER.glob("*.request.json"))


def body(name):
    return json.loads((FOLDER / f"{name}.request.json").read_text())["body"]


def read(name, **options):
    [path] = FOLDER.glob(f"{name}.response.*")
    options = {"start": body(name).get("routed_experts_start_len")} | options
    return list(ext.read_rollouts(path, model=MODEL, **options))


@pytest.fixture(scope="module")
def reference():
    """For token ids, the routes `[T - 1, M, K]` and each next token's log-prob."""
    model = pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained(MODEL)
    chosen = []
    for layer in model.model.layers[1:]:
        layer.mlp.experts.register_forward_pre_hook(lambda _, inputs: chosen.append(inputs[1]))

    @torch.no_grad()
    def run(token_ids):
        chosen.clear()
        tokens = torch.tensor(token_ids).long()
        logprobs = model(tokens[None, :-1]).logits[0].log_softmax(1).gather(1, tokens[1:, None])
        return torch.stack(chosen, 1).numpy(), logprobs[:, 0].numpy()

    return run


@pytest.mark.parametrize("name", [name for name in NAMES if name not in REFUSED])
def test_routes_and_logprobs_are_those_of_transformers(name, reference):
    rollouts, start = read(name), body(name).get("routed_experts_start_len", 0)
    assert len(rollouts) == (2 if name.endswith("_n2") else 1)
    for rollout in rollouts:
        routes, logprobs = reference(rollout.token_ids)
        first = rollout.prompt_length - 1 if start == -1 else start
        ids = rollout.routes.expert_ids[:, 1:]
        assert (ids[:first] == -1).all() and (ids[-1] == -1).all()
        np.testing.assert_array_equal(np.sort(ids[first:-1]), np.sort(routes[first:]))
        expected = logprobs[rollout.prompt_length - 1 :]
        np.testing.assert_allclose(rollout.logprobs, expected, atol=1e-4)


@pytest.mark.parametrize("name", REFUSED)
def test_a_reply_without_every_route_names_the_remedy(name):
    with pytest.raises(ext.MoeExtError, match=REFUSED[name]):
        read(name)
