"""Rollouts from files."""

import json
from collections.abc import Iterator

from megatron_moe_ext._files import PathLike, open_text
from megatron_moe_ext.routes.rollout import Rollout
from megatron_moe_ext.routes.routes import Routes


def read_rollouts(path: PathLike) -> Iterator[Rollout]:
    """Yield the rollouts of a JSON Lines file."""
    with open_text(path) as text:
        for number, line in enumerate(text, 1):
            r = json.loads(line)
            tokens = r["prompt_token_ids"] + r["token_ids"]
            start = r.get("routed_experts_prompt_start", 0)
            routes = Routes.from_vllm(r["routed_experts"], num_tokens=len(tokens), start=start)
            prompt, name = len(r["prompt_token_ids"]), f"{path} line {number}"
            yield Rollout(tokens, prompt, r.get("logprobs"), routes, r.get("reward"), name)
