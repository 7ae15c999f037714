"""The routing dimensions of a model, and the check of routes against them."""

from dataclasses import dataclass

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.routes.routes import Routes


@dataclass(frozen=True)
class ModelShape:
    """`moe_layers` holds the decoder layers that have a router, counted from 0."""

    num_layers: int
    moe_layers: tuple[int, ...]
    num_experts: int
    topk: int

    def columns(self, routes: Routes, name: str) -> tuple[int, ...]:
        """Check `routes` and give each MoE layer's place on their layer axis.

        `name` says which sequence this is in an error.
        """
        _, layers, topk = routes.expert_ids.shape
        if layers not in (self.num_layers, len(self.moe_layers)):
            raise MoeExtError(
                f"{name} has routes for {layers} layers, but the model has {self.num_layers} "
                f"layers, {len(self.moe_layers)} of them MoE. Pass one row per layer or one per "
                "MoE layer, from this model."
            )
        if topk != self.topk:
            raise MoeExtError(
                f"{name} has {topk} experts per token, but the model's top-k is {self.topk}. "
                "Pass routes from this model."
            )
        if routes._max_id >= self.num_experts:
            token, layer, _ = (axis[0] for axis in (routes.expert_ids >= self.num_experts).nonzero())
            raise MoeExtError(
                f"{name} uses expert {routes.expert_ids[token, layer].max()} at token {token}, "
                f"layer row {layer}, but the model has {self.num_experts} experts. If the engine "
                "ran EPLB, these are physical slots: map them back with its placement."
            )
        all_layers = layers == self.num_layers
        return self.moe_layers if all_layers else tuple(range(len(self.moe_layers)))
