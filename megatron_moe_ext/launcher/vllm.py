"""vLLM's HTTP interface, as of 0.30."""

from pathlib import Path
from typing import Any

from megatron_moe_ext.launcher.engine import NO_ROUTES, SAMPLING, Engine, Reply

_DEV_MODE = "Start it with VLLM_SERVER_DEV_MODE=1"


class VLLM(Engine):
    """A running `vllm serve`. docs/launcher.md has the flags that it needs."""

    def _check_server(self) -> int:
        remedy = "Give the address of a vLLM server, without /v1"
        try:
            card = self._request("GET", "/v1/models", remedy=remedy)["data"][0]
            self._name, longest = card["id"], int(card["max_model_len"])
            self._source = card.get("root") or self._name
        except (LookupError, TypeError):
            raise self._error(f"lists no model as vLLM does. {remedy}") from None
        self._reset_cache()
        return longest

    def _sample(
        self, prompt: str | list[int], max_tokens: int, seed: int = 0, **sampling: Any
    ) -> Reply:
        body = {"model": self._name, "prompt": prompt, "max_tokens": max_tokens, "seed": seed}
        body |= SAMPLING | sampling
        body |= {"logprobs": 0, "return_token_ids": True, "return_tokens_as_token_ids": True}
        remedy = "Check the prompts and max_tokens, or look in its log"
        reply = self._request("POST", "/v1/completions", body, remedy=remedy)
        try:
            texts = [choice["text"] for choice in reply["choices"]]
            routed = all(choice.get("routed_experts") for choice in reply["choices"])
            details = reply["usage"].get("prompt_tokens_details")
        except (LookupError, TypeError, AttributeError):
            raise self._error(f"sent no completion: {reply!r:.200}. Look in its log") from None
        if not routed:
            raise self._error(NO_ROUTES)
        rollouts = self._rollouts(reply)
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
