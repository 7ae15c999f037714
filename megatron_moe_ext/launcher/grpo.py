"""GRPO's advantages and clipped objective.

Shapes: N generated tokens in all rollouts, n in one micro-batch.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.launcher.settings import as_rollouts
from megatron_moe_ext.rollouts.rollout import Rollout


def advantages(rollouts: Iterable[Rollout]) -> np.ndarray:
    """GRPO's advantages: each rollout's reward, standardized among the rollouts of its prompt.

    A prompt with one rollout is compared with all rollouts, where it would otherwise teach nothing.
    """
    rollouts = as_rollouts(rollouts)
    if name := next((rollout.name for rollout in rollouts if rollout.reward is None), None):
        raise MoeExtError(f"{name} has no reward. Give every rollout one.")
    rewards = np.array([rollout.reward for rollout in rollouts], dtype=np.float64)
    groups = defaultdict(list)
    for i, rollout in enumerate(rollouts):
        groups[rollout.token_ids[: rollout.prompt_length].tobytes()].append(i)
    scores = np.empty_like(rewards)
    for members in groups.values():
        peers = rewards[members] if len(members) > 1 else rewards
        scores[members] = (rewards[members] - peers.mean()) / (peers.std() + 1e-6)
    return scores


def clipped_loss(
    place: torch.Tensor,
    old_logprobs: torch.Tensor,
    advantage: torch.Tensor,
    clip: float,
    logprobs: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
    """Megatron's loss function: the summed loss, its token count, and totals for the log.

    `logprobs` is `[n, 1]`, and `place` `[n]` says where those tokens are among the N.
    """
    ratio = torch.exp(logprobs[:, 0] - old_logprobs[place])
    plain, clipped = ratio * advantage[place], ratio.clamp(1 - clip, 1 + clip) * advantage[place]
    loss, tokens = -torch.minimum(plain, clipped).sum(), place.new_tensor(len(place)).int()
    return loss, tokens, {"totals": torch.stack([loss.detach(), (clipped < plain).sum(), tokens])}
