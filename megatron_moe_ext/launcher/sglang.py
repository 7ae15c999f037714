"""SGLang's native HTTP interface, as of 1.0."""

import os
import re
from pathlib import Path
from typing import Any

from megatron_moe_ext.launcher.engine import NO_ROUTES, PROBE_SAMPLING, Engine, Reply

_KEY = "SGLANG_ADMIN_API_KEY"
_SAME_KEY = f"Start it with --admin-api-key KEY, and set {_KEY} to the same key"
_WANTED = {"return_logprob": True, "return_routed_experts": True, "return_prompt_token_ids": True}


class SGLang(Engine):
    """The same as `VLLM`, for a running SGLang server. It ignores `seed`.

    Start it with `--enable-return-routed-experts` and `--admin-api-key`, and give the trainer that
    key in `SGLANG_ADMIN_API_KEY`.
    """

    _MASK = "Upgrade to SGLang 1.0.1"

    def _credentials(self) -> dict[str, str]:
        key = os.environ.get(_KEY, "").strip()
        if not re.fullmatch(r"[!-~]+", key):
            raise self._error(f"takes weights only with a key, in plain ASCII. {_SAME_KEY}")
        return {"Authorization": f"Bearer {key}"}

    def _check_server(self) -> int:
        remedy = f"Give the address of an SGLang server. {_SAME_KEY}"
        info = self._request("GET", "/server_info", remedy=remedy)
        try:
            self._source = info["served_model_name"]  # its --model-path, unless it was renamed
            return int(info["max_req_input_len"]) - 1
        except (LookupError, TypeError):
            raise self._error(f"does not describe itself as SGLang does. {remedy}") from None

    def _answer_to(self, probe: list[int]) -> Reply:
        """Greedy, so that the same weights give the same answer without a seed."""
        return self._sample(probe, PROBE_SAMPLING | {"top_k": 1}, masked=False)

    def _sample(self, prompt: str | list[int], sampling: dict[str, Any], masked: bool) -> Reply:
        del sampling["seed"]  # Seeded sampling ends a server that lacks the compiled kernels.
        sampling["max_new_tokens"] = sampling.pop("max_tokens")
        field = "text" if isinstance(prompt, str) else "input_ids"
        body = {field: prompt, "sampling_params": sampling, **_WANTED}
        if masked:
            body["return_sampling_mask"] = True
        remedy = "Check the prompts and max_tokens, or look in its log"
        reply = self._request("POST", "/generate", body, remedy=remedy)
        samples = reply if isinstance(reply, list) else [reply]
        try:
            cached = max(sample["meta_info"]["cached_tokens"] for sample in samples)
            whole = all(sample["meta_info"]["routed_experts"] for sample in samples)
        except (LookupError, TypeError, ValueError):
            whole = False
        if not whole:
            raise self._error(f"{NO_ROUTES}, or look in its log for an abort: {reply!r:.200}")
        texts = [sample.get("text", "") for sample in samples]
        return Reply(self._rollouts(samples, masked), texts, cached)

    def _load(self, folder: Path) -> None:
        body = {"model_path": str(folder), "flush_cache": True}
        remedy = (
            f"Check its --admin-api-key against {_KEY}, that it serves the model that you train, "
            f"and that it can read {folder}, or set weights_path"
        )
        self._request("POST", "/update_weights_from_disk", body, remedy=remedy)
