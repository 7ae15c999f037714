"""The check of routes against a model, and where its MoE layers stand on their layer axis."""

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.models.shape import ModelShape
from megatron_moe_ext.rollouts.routes import Routes, is_copied, max_id, stored


def moe_rows(shape: ModelShape, layers: int, topk: int, name: str) -> tuple[int, ...]:
    """Each MoE layer's place among `layers` layer rows. Errors call the routes `name`."""
    if layers not in (shape.num_layers, len(shape.moe_layers)):
        raise MoeExtError(
            f"{name} has routes for {layers} layers, but the model has {shape.num_layers} "
            f"layers, {len(shape.moe_layers)} of them MoE. Pass one row per layer or one per "
            "MoE layer, from this model."
        )
    if topk != shape.topk:
        raise MoeExtError(
            f"{name} has {topk} experts per token, but the model's top-k is {shape.topk}. "
            "Pass routes from this model."
        )
    return shape.moe_layers if layers == shape.num_layers else tuple(range(layers))


def layer_columns(shape: ModelShape, routes: Routes, name: str) -> tuple[int, ...]:
    """`moe_rows`, and a check of the ids. Replay checks uncopied ones as it cuts them."""
    _, layers, topk = stored(routes).shape
    rows = moe_rows(shape, layers, topk, name)
    if is_copied(routes) and max_id(routes) >= shape.num_experts:
        beyond = (routes.expert_ids >= shape.num_experts).nonzero()
        token, layer, _ = (axis[0] for axis in beyond)
        raise MoeExtError(
            f"{name} uses expert {routes.expert_ids[token, layer].max()} at token {token}, "
            f"layer row {layer}, but the model has {shape.num_experts} experts. If the engine "
            "ran EPLB, these are physical slots: map them back with its placement."
        )
    return rows
