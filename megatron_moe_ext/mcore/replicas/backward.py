"""The places in the autograd graph at which a layer's replicas come and their gradients go.

In the forward, `join` stands before the home experts, `receive` between them and the replicas, and
`leave` after both. So in backward, the weights are back before the replicas need them, and their
gradient leaves before the home experts' backward begins. All ranks pass these nodes at the same
places between the dispatcher's collectives, whether they hold a replica or not.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron_moe_ext.mcore import internals
from megatron_moe_ext.mcore.replicas.pool import Plan, Pool
from megatron_moe_ext.mcore.replicas.transfer import ByExpert, Packing, Return


@dataclass
class Passage:
    """One call of one layer's experts."""

    pool: Pool
    plan: Plan
    below: Plan | None  # of the nearest layer before this one that has replicas
    last: bool  # whether DDP may reduce the gradients after this micro-batch
    returning: Return | None = None

    def join(self, tokens: Tensor, home: ByExpert) -> Tensor:
        """Returned gradients that do not go into `main_grad` reach the parameters from here."""
        if not self.plan.trainable or not torch.is_grad_enabled():
            return tokens
        # DDP reduces a bucket once its gradients are complete, and expert-DP peers have other
        # plans. So every home gradient waits for this node, and the views release them in order.
        parameters = list(dict.fromkeys(p for expert in home for p in expert if p.requires_grad))
        views = [parameter.view_as(parameter) for parameter in parameters]
        return _Join.apply(self, parameters, _anchor(tokens, True), tokens, *views)

    def receive(self, output: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The home experts' `output`, and the parameters of this rank's replicas in turn."""
        if self.plan.replicas is None and not (self.last and self.pool.kept(self.plan.layer)):
            return output, []
        output, *weights = _Receive.apply(self, _anchor(output, bool(self.plan.trainable)), output)
        return output, weights

    def leave(self, output: Tensor) -> Tensor:
        return output if self.plan.replicas is None else _Leave.apply(self, output)


def _anchor(like: Tensor, needed: bool) -> Tensor:
    """Puts a node on the backward path of a rank whose own experts are all frozen."""
    return like.new_empty(0).requires_grad_(needed and torch.is_grad_enabled())


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, passage: Passage, parameters: list[Tensor], anchor: Tensor, *inputs: Tensor
    ) -> Tensor:
        ctx.passage, ctx.parameters = passage, parameters
        return inputs[0].detach()

    @staticmethod
    def backward(ctx: Any, for_tokens: Tensor) -> tuple[Tensor | None, ...]:
        returning, ctx.passage.returning = ctx.passage.returning, None
        sums: dict[Tensor, Tensor] = {}
        for parameter, gradient in returning.take() if returning else ():
            # With gradient accumulation fusion, DDP throws `.grad` away.
            if getattr(parameter, "grad_added_to_main_grad", False):
                parameter.main_grad.add_(gradient)
            else:
                sums[parameter] = sums[parameter] + gradient if parameter in sums else gradient
        return None, None, None, for_tokens, *map(sums.get, ctx.parameters)


class _Receive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passage: Passage, anchor: Tensor, output: Tensor) -> tuple[Tensor, ...]:
        ctx.passage, plan = passage, passage.plan
        ctx.set_materialize_grads(False)  # a frozen weight's would be an expert's worth of zeros
        if plan.replicas is None:
            return (output.detach(),)
        passage.pool.fetch(plan)
        rows = Packing(plan.replicas.home[0]).unpack(plan.replicas.wait())
        rows = [[weight.detach() for weight in row] for row in rows]
        frozen = [w for row in rows for place, w in enumerate(row) if place not in plan.trainable]
        ctx.mark_non_differentiable(*frozen)
        return output.detach(), *(weight for row in rows for weight in row)

    @staticmethod
    def backward(ctx: Any, for_output: Tensor, *found: Tensor | None) -> tuple[Tensor | None, ...]:
        passage: Passage = ctx.passage
        pool, plan = passage.pool, passage.plan
        pool.release(plan)
        # The weights go first: the layer below needs them sooner than DDP needs the gradients.
        if passage.below is not None:
            pool.fetch(passage.below)
        if plan.replicas is not None and plan.trainable:
            like = plan.replicas.home[0]
            gradients = [
                [
                    torch.zeros_like(like[place]) if (g := found[first + place]) is None else g
                    for place in plan.trainable
                ]
                for first in range(0, len(found), len(like))
            ]
            # Only autograd knows which gradients a partial backward wants.
            direct = plan.direct and internals.backward_is_whole()
            passage.returning = pool.take_gradients(plan, gradients, direct)
        if passage.last:
            pool.pay(plan.layer)
        return None, None, for_output


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passage: Passage, output: Tensor) -> Tensor:
        ctx.passage = passage
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        ctx.passage.pool.fetch(ctx.passage.plan)
        ctx.passage.plan.replicas.wait()
        return None, gradient
