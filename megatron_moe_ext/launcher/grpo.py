"""GRPO's advantages and clipped objective. Shapes: N generated tokens, [b, s] one micro-batch."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from megatron_moe_ext.routes.rollout import Rollout


def advantages(rollouts: Sequence[Rollout]) -> torch.Tensor:
    """`[N]`: each token's rollout's reward, standardized among the rollouts of its prompt.

    A prompt with one rollout is compared with all rollouts, where it would otherwise teach nothing.
    """
    rewards = np.array([rollout.reward for rollout in rollouts], dtype=np.float64)
    groups = defaultdict(list)
    for i, rollout in enumerate(rollouts):
        groups[rollout.token_ids[: rollout.prompt_length].tobytes()].append(i)
    scores = np.empty_like(rewards)
    for members in groups.values():
        peers = rewards[members] if len(members) > 1 else rewards
        scores[members] = (rewards[members] - peers.mean()) / (peers.std() + 1e-6)
    generated = [len(rollout.token_ids) - rollout.prompt_length for rollout in rollouts]
    return torch.from_numpy(scores.repeat(generated)).float()


def clipped_loss(
    target: torch.Tensor,
    old_logprobs: torch.Tensor,
    advantage: torch.Tensor,
    clip: float,
    negative_logprobs: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
    """Megatron's loss function: the summed loss, its token count, and totals for the log."""
    generated = target >= 0
    place = target[generated]
    ratio = torch.exp(-negative_logprobs[generated].float() - old_logprobs[place])
    plain, clipped = ratio * advantage[place], ratio.clamp(1 - clip, 1 + clip) * advantage[place]
    loss, tokens = -torch.minimum(plain, clipped).sum(), generated.sum(dtype=torch.int)
    return loss, tokens, {"totals": torch.stack([loss.detach(), (clipped < plain).sum(), tokens])}
