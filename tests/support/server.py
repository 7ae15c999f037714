"""A stand-in for `vllm serve` that samples with transformers. No figure comes from it.

Like vLLM's, its prefix cache keeps keys, values and routes until it is reset. The first part of a
URL's path may name one of `FAULTS`, as in http://127.0.0.1:PORT/no-reset.
"""

import base64
import copy
import io
import json
import multiprocessing
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import torch
import transformers

NAME, BLOCK = "qwen3moe_dense0", 32
FAULTS = ["no-reload", "no-reset", "no-routes", "no-details", "no-dev-mode", "busy", "slow"]
FAULTS += ["other-model", "spoilt-reload", "processed", "remote", "moved", "no-mask", "tokenizer"]


class Engine:
    def __init__(self, folder):
        self.cache, self.requests, self.root = {}, [], str(folder)
        self.load(folder)

    def load(self, folder):
        self.model = transformers.Qwen3MoeForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def forward(self, tokens, past):
        """The last logits `[b, vocabulary]`, and routes `[b, s, layers, k]` with a dense layer."""
        output = self.model(tokens, past_key_values=past, output_router_logits=True)
        ids = torch.stack(output.router_logits, 1).topk(self.model.config.num_experts_per_tok)[1]
        ids = torch.cat([torch.zeros_like(ids[:, :1]), ids], 1)
        return output.logits[:, -1], ids.unflatten(0, tokens.shape)

    def prefill(self, prompt):
        """The keys, values and routes of the prompt's whole blocks, and how many were cached."""
        past, routes, cached = transformers.DynamicCache(), [], 0
        for end in range(BLOCK, len(prompt), BLOCK):
            if (key := tuple(prompt[:end])) in self.cache:
                cached = end
            else:
                ids = self.forward(torch.tensor([prompt[end - BLOCK : end]]), past)[1]
                self.cache[key] = past, [*routes, ids]
            past, routes = copy.deepcopy(self.cache[key])
        return past, routes, cached

    @torch.no_grad()
    def complete(self, body, fault):
        prompt, n, temperature = body["prompt"], body.get("n", 1), body["temperature"]
        past, routes, cached = self.prefill(prompt)
        past.batch_repeat_interleave(n)
        tokens = torch.tensor([prompt[len(routes) * BLOCK :]] * n)
        routes, drawn, logprobs = [part.expand(n, -1, -1, -1) for part in routes], [], []
        kept = []
        generator = torch.Generator().manual_seed(body["seed"])
        for _ in range(body["max_tokens"]):
            raw, ids = self.forward(tokens, past)
            logits = raw / temperature
            if body.get("top_k", -1) > 0:
                logits = transformers.TopKLogitsWarper(body["top_k"])(None, logits)
                logits = transformers.TopPLogitsWarper(body["top_p"])(None, logits)
            kept.append(logits.isfinite())
            tokens = logits.softmax(1).multinomial(1, generator=generator)
            shown = logits if fault == "processed" else raw
            logprobs.append(shown.log_softmax(1).gather(1, tokens))
            routes.append(ids)
            drawn.append(tokens)
        columns = [torch.cat(parts, 1) for parts in (drawn, logprobs, routes)]
        choices = [
            _choice(i, prompt, *row, fault) for i, row in enumerate(zip(*columns, strict=True))
        ]
        for choice, rows in zip(choices, torch.stack(kept, 1), strict=True):
            if body.get("masked"):
                choice["sampling_mask"] = [row.nonzero()[:, 0].tolist() for row in rows]
        details = None if fault == "no-details" else {"cached_tokens": cached}
        usage = {"prompt_tokens": len(prompt), "prompt_tokens_details": details}
        return {"object": "text_completion", "model": NAME, "choices": choices, "usage": usage}

    def answer(self, path, body, fault):
        """The status and the reply."""
        if path == "/requests":  # for the tests alone
            return 200, self.requests
        self.requests.append({"path": path, "body": body})
        if path == "/v1/models":
            root = "an/org-on-a-hub" if fault == "remote" else self.root
            card = {"id": NAME, "root": root, "max_model_len": 512}
            return 200, {"object": "list", "data": [card]}
        if path == "/v1/completions":
            return 200, self.complete(body, fault)
        if path == "/tokenize" and fault == "tokenizer":
            return 200, {"tokens": list(body["prompt"].encode())}
        if path == "/inference/v1/generate":
            request = {"prompt": body["token_ids"], "masked": fault != "no-mask"}
            reply = self.complete(request | body["sampling_params"], "processed")
            for choice in reply["choices"]:
                del choice["prompt_token_ids"], choice["text"]
                if body["output_mode"] == "text":
                    choice["text"] = bytes(choice["token_ids"]).decode("latin-1")
            return 200, reply
        if path == "/reset_prefix_cache" and fault != "no-dev-mode":
            if fault not in ("no-reset", "busy"):
                self.cache.clear()
            return 200, {"success": fault != "busy"}
        if path == "/collective_rpc" and body["method"] == "reload_weights":
            if fault != "no-reload":
                self.load(body["kwargs"]["weights_path"])
            if fault == "spoilt-reload":  # as vLLM's CPU back end does
                for name, weight in self.model.named_parameters():
                    weight.data = weight.data.flip(-1) if ".experts." in name else weight.data
            return 200, {"results": [None]}
        return 404, {"detail": "Not Found"}


def _choice(index, prompt, tokens, logprobs, routes, fault):
    np.save(file := io.BytesIO(), routes[:, :, : 2 if fault == "other-model" else None].byte())
    return {
        "index": index,
        "text": "",
        "logprobs": {"token_logprobs": logprobs.tolist()},
        "finish_reason": "length",
        "token_ids": tokens.tolist(),
        "prompt_token_ids": prompt,
        "routed_experts": None
        if fault == "no-routes"
        else base64.b64encode(file.getvalue()).decode(),
    }


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = next((name for name in FAULTS if self.path.startswith(f"/{name}/")), None)
        path = self.path.removeprefix(f"/{fault}")
        if fault == "moved":
            self.send_response(307)
            self.send_header("Location", path)
            return self.end_headers()
        time.sleep(5 if fault == "slow" else 0)
        with self.server.lock:
            status, reply = self.server.engine.answer(path, json.loads(content or "null"), fault)
        with suppress(ConnectionError):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


def _serve(server, folder):
    transformers.logging.disable_progress_bar()
    server.engine, server.lock = Engine(folder), threading.Lock()
    server.serve_forever()


@contextmanager
def serving(folder):
    """Yields the URL of a server in a process of its own."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.socket.listen(64)
        process = multiprocessing.get_context("fork").Process(target=_serve, args=(server, folder))
        process.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            process.kill()
            process.join()
