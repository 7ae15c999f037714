"""Finding out which token each router row really held, without any layout arithmetic.

Every real token of a batch has an id of its own, from 1, and padding is 0. The decoder's input
then names the token in each row, as the embedding that it equals.
"""

from tests.support import models, training

# isort: split
import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu

import megatron_moe_ext as ext

LENGTHS = [5, 13, 2, 8]
TOKENS = list(torch.arange(1, 1 + sum(LENGTHS)).split(LENGTHS))
# Row t is the route of token t + 1: `[tokens, layers, topk]`.
TABLE = np.random.default_rng(0).random((sum(LENGTHS), 4, 8)).argsort()[..., :2]
# As an engine returns them, without a row for the last token.
ENGINE_IDS = [torch.from_numpy(TABLE[tokens[:-1].numpy() - 1]) for tokens in TOKENS]
ROUTES = [ext.Routes(ids, num_tokens=len(ids) + 1) for ids in ENGINE_IDS]


class Probe:
    def __init__(self, setup):
        ext.apply_patches(training.UNCHECKED)
        [self.model] = models.build(setup)
        self._moe = ext.attach(self.model)
        part = self.model.embedding.word_embeddings.weight.detach()
        parts = [torch.empty_like(part) for _ in range(setup.tp)]
        dist.all_gather(parts, part, group=mpu.get_tensor_model_parallel_group())
        self._embeddings, self._seen = torch.cat(parts), {}
        self.model.decoder.register_forward_pre_hook(self._note_tokens, with_kwargs=True)
        self.model.decoder.layers[2].mlp.router.register_forward_hook(self._note_experts)

    def _note_tokens(self, _, args, kwargs):
        distances = torch.cdist(kwargs["hidden_states"].flatten(0, 1), self._embeddings)
        self._seen["tokens"] = distances.argmin(1).tolist()

    def _note_experts(self, _, args, output):
        self._seen["experts"] = [set(row.nonzero().flatten().tolist()) for row in output[1]]

    def check(self, input_ids, packed=None, routes=ROUTES, **extra):
        """Each token reaches a router once, with its own route, and no padding is counted."""
        with torch.no_grad(), self._moe.step() as report, self._moe.replay(routes, **extra):
            self.model(input_ids, None, None, packed_seq_params=packed)
        everyone = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, self._seen)
        rows = [
            row for seen in everyone for row in zip(seen["tokens"], seen["experts"], strict=True)
        ]
        replayed = {int(token) for tokens in TOKENS for token in tokens[:-1]}
        found = sorted((token, sorted(used)) for token, used in rows if token in replayed)
        assert found == [(token, sorted(TABLE[token - 1, 2])) for token in sorted(replayed)]
        counts = np.bincount([e for token, used in rows if token for e in used], minlength=8)
        assert report.expert_counts[1].tolist() == counts.tolist()
        assert report.metrics()["moe/fallback_fraction"] == 0
