"""The loop on one rank, against a stand-in for SGLang that is checked against real captures."""

import base64
import dataclasses
import io
import json
import os

from tests.distributed.test_live import MODEL, ask, assert_part_of, error_of, live_job, one_step
from tests.support import data, ranks, server

# isort: split
import numpy as np
import pytest

from megatron_moe_ext.launcher import Policy, SGLang, train
from megatron_moe_ext.launcher.settings import EngineSettings

SESSION = json.loads((data.DATA / "sglang_session.json").read_text())


class StandIn(server.Engine):
    """The stand-in for vLLM, behind SGLang's interface."""

    def answer(self, path, body, fault):
        if path == "/requests":
            return 200, self.requests
        self.requests.append({"path": path, "body": body})
        if path == "/server_info":
            return 200, {"served_model_name": self.root, "max_req_input_len": 506}
        if path == "/generate":
            sampling = body["sampling_params"] | {"masked": body.get("return_sampling_mask")}
            samples = self.generate(body["input_ids"], sampling, fault)
            return 200, samples if len(samples) > 1 else samples[0]
        if path == "/update_weights_from_disk":
            if fault != "no-reload":
                self.load(body["model_path"])
            if body["flush_cache"] and fault != "no-reset":
                self.cache.clear()
            return 200, {"success": True}
        return 404, {"detail": "Not Found"}

    def generate(self, prompt, sampling, fault):
        """Unseeded. Log-probs include the temperature, unless the sampling is greedy."""
        raw = fault == "raw" or sampling["top_k"] == 1
        request = {"prompt": prompt, "max_tokens": sampling["max_new_tokens"], **sampling}
        request["seed"] = len(self.requests)
        reply = self.complete(request, None if raw else "processed")
        samples = []
        for choice in reply["choices"]:
            tokens, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
            routes = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
            routes = routes[:, :, : 2 if fault == "other-model" else None].astype("<i4")
            meta = {
                "finish_reason": {"type": "length"},
                "cached_tokens": reply["usage"]["prompt_tokens_details"]["cached_tokens"],
                "output_token_logprobs": [[*x, None] for x in zip(logprobs, tokens, strict=True)],
                "routed_experts": base64.b64encode(routes.tobytes()).decode(),
            }
            if sampling["masked"]:
                meta["output_token_sampling_mask"] = choice["sampling_mask"]
                meta["output_token_sampling_logprobs"] = logprobs
            if fault == "no-routes":
                del meta["routed_experts"]
            samples.append(
                {"text": "", "output_ids": tokens, "prompt_token_ids": prompt, "meta_info": meta}
            )
        return samples


class Guarded(server._Handler):
    def do_POST(self):
        if "update_weights" in self.path and self.headers["Authorization"] != "Bearer key":
            return self.send_error(401)
        return super().do_POST()


@pytest.fixture
def url(monkeypatch):
    monkeypatch.setattr(server, "Engine", StandIn)
    monkeypatch.setattr(server, "FAULTS", [*server.FAULTS, "raw"])
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", "key")
    monkeypatch.setattr(server, "_Handler", Guarded)
    with server.serving(MODEL) as address:
        yield address


@pytest.mark.slow
def test_the_loop_follows_the_weights_and_names_each_fault(url):
    expected = {
        "elsewhere": "HTTP 404",
        "no-routes": "--enable-return-routed-experts",
        "raw": "SGLANG_RETURN_ORIGINAL_LOGPROB",
        "other-model": "seems to be another model",
        "no-reset": "did not reset its prefix cache",
        "no-reload": "did not take the weight update",
    }
    job = live_job(url, parallel={}, plugin={"strict": True}, temperature=0.7, checkpoint_path=None)
    job = dataclasses.replace(job, engine=EngineSettings(url=url, kind="sglang"), steps=2)

    def run():
        steps = []
        train.run(job, lambda event, **fields: steps.append(fields) if event == "step" else None)
        policy = Policy(MODEL, lr=1e-4, temperature=0.7)

        def loop(fault):
            engine = SGLang(f"{url}/{fault}", policy)
            engine.update_weights()
            one_step(policy, engine)
            engine.update_weights()

        errors = [error_of(loop, fault) for fault in expected]
        os.environ["SGLANG_ADMIN_API_KEY"] = ""
        assert "--admin-api-key" in error_of(SGLang, url, policy)
        return steps, errors

    [(steps, errors)] = ranks.run(1, run)
    assert len(steps) == 2
    for step in steps:  # both sides are in fp32, so one stale step would show
        assert step["max_logprob_gap"] < 1e-4 and step["engine_agreement"] > 0.999
        assert step["grad_norm"] > 0
    for message, part in zip(errors, expected.values(), strict=True):
        assert part in message

    real = {call["path"]: call["body"] for call in SESSION}
    for call in ask(url, "/requests"):
        if call["path"] in real:
            assert_part_of(call["body"], real[call["path"]])
    for call in SESSION:
        if call["path"] != "/update_weights_from_disk":  # whose reply is not read
            assert_part_of(ask(url, call["path"], call["body"]), call["reply"])


def test_the_loop_with_top_p(url):
    def gap():
        policy = Policy(MODEL, lr=1e-4)
        engine = SGLang(url, policy, top_p=0.8, top_k=20)
        assert engine.generate([{"prompt_token_ids": [1]}], max_tokens=1)[0].sampling_mask
        return one_step(policy, engine)

    assert ranks.run(1, gap)[0] < 1e-4
