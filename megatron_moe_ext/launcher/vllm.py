"""vLLM's HTTP interface, as of 0.30, and of 0.36 for sampling masks."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.launcher.engine import NO_ROUTES, Engine, Reply

_DEV_MODE = "Start it with VLLM_SERVER_DEV_MODE=1"


class VLLM(Engine):
    """A running `vllm serve` that samples from `policy`. Making one checks the server.

    Its weights get replaced, so give the run a server of its own. Start it on loopback, with
    `VLLM_SERVER_DEV_MODE=1`, `--enable-return-routed-experts` and `--enable-prompt-tokens-details`.
    For a temperature other than 1, add `--logprobs-mode processed_logprobs`.

    Args:
        url: The server's address, such as `http://127.0.0.1:8000`.
        timeout: The seconds that one batch of rollouts or one weight update may take.
        weights_path: A folder that the server can read too. The default is a temporary one.
        top_p: Truncates the sampling, and needs a `top_k`.
        top_k: Truncates the sampling, and is at least 2. The rollouts then have sampling masks.
    """

    _MASK = (
        "Start vLLM 0.36 or later with --return-sampling-mask --enable-scale-out "
        "--logprobs-mode processed_logprobs"
    )

    def _check_server(self) -> int:
        remedy = "Give the address of a vLLM server, without /v1"
        try:
            card = self._request("GET", "/v1/models", remedy=remedy)["data"][0]
            self._name, longest = card["id"], int(card["max_model_len"])
            self._source = card.get("root") or self._name
        except (LookupError, TypeError):
            raise self._error(f"lists no model as vLLM does. {remedy}") from None
        self._reset_cache()
        self._output = "tokens"
        if self._truncation:
            with suppress(MoeExtError):  # A server without a tokenizer refuses to send text.
                self._tokenize("a")
                self._output = "text"
        return longest

    def _tokenize(self, text: str) -> Any:
        body, remedy = {"model": self._name, "prompt": text}, "Give prompts as prompt_token_ids"
        return self._request("POST", "/tokenize", body, remedy=remedy)["tokens"]

    def _sample(self, prompt: str | list[int], sampling: dict[str, Any], masked: bool) -> Reply:
        sampling = sampling | {"logprobs": 0}
        remedy = "Check the prompts and max_tokens, or look in its log"
        if masked:  # Only the token endpoint returns masks.
            tokens = self._tokenize(prompt) if isinstance(prompt, str) else prompt
            body = {"token_ids": tokens, "sampling_params": sampling, "output_mode": self._output}
            path, remedy = "/inference/v1/generate", f"{self._MASK}. {remedy}"
        else:
            body = {"prompt": prompt, "return_token_ids": True, "return_tokens_as_token_ids": True}
            path, body = "/v1/completions", body | sampling
        reply = self._request("POST", path, {"model": self._name, **body}, remedy=remedy)
        try:
            texts = [choice.get("text", "") for choice in reply["choices"]]
            routed = all(choice.get("routed_experts") for choice in reply["choices"])
            details = reply["usage"].get("prompt_tokens_details")
        except (LookupError, TypeError, AttributeError):
            raise self._error(f"sent no completion: {reply!r:.200}. Look in its log") from None
        if not routed:
            raise self._error(NO_ROUTES)
        if self._output == "text" and not all("text" in choice for choice in reply["choices"]):
            raise self._error(f"sends no text with its sampling masks. {self._MASK}")
        rollouts = self._rollouts(reply | {"prompt_token_ids": body.get("token_ids")}, masked)
        if details is None:
            raise self._error(
                "does not report hits in its prefix cache, so a reset cannot be checked. Start it "
                "with --enable-prompt-tokens-details"
            )
        return Reply(rollouts, texts, details.get("cached_tokens") or 0)

    def _load(self, folder: Path) -> None:
        call = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        remedy = f"Check that it serves the model that you train, and that it can read {folder}"
        self._request("POST", "/collective_rpc", call, remedy=f"{remedy}, or set weights_path")
        self._reset_cache()

    def _reset_cache(self) -> None:
        if self._request("POST", "/reset_prefix_cache", remedy=_DEV_MODE) == {"success": False}:
            raise self._error(
                "did not reset its prefix cache, because requests are running. Give this run a "
                "server of its own"
            )
