"""What `attach` finds out for balancing: which layers can have replicas, and what one costs."""

import warnings
from collections import Counter
from collections.abc import Sequence

import torch

from megatron_moe_ext.config import Config
from megatron_moe_ext.errors import MoeExtError, MoeExtWarning
from megatron_moe_ext.mcore.model import Chunk, Topology, gather_objects
from megatron_moe_ext.mcore.replicas.dispatch import Dispatch
from megatron_moe_ext.mcore.replicas.planner import Question
from megatron_moe_ext.mcore.replicas.pool import divide_budget
from megatron_moe_ext.mcore.replicas.speeds import agree_on_speeds
from megatron_moe_ext.replica_plan.timed import Costs


def balanced_layers(
    chunks: Sequence[Chunk], topology: Topology, spares: int, nodes: tuple[int, ...]
) -> dict[int, Dispatch]:
    """By ordinal, the layers in which a replica is exact on every rank. Collective."""
    numbers, groups = topology.shape.moe_layers, topology.groups
    with topology.failing_together():
        layers = {
            layer.place.ordinal: Dispatch(layer.module, index, spares, groups, nodes)
            for chunk in chunks
            for index, layer in enumerate(chunk.layers)
        }
        mine = {
            n: (at.addition(), at.experts.kinds, at.experts.traits()) for n, at in layers.items()
        }
    everyones, reasons = gather_objects(mine, groups.tp_dp_cp), {}
    with topology.failing_together():
        for ordinal in layers:
            additions, kinds, traits = zip(*(theirs[ordinal] for theirs in everyones), strict=True)
            if any(theirs != kinds[0] for theirs in kinds):
                raise MoeExtError(
                    f"Balancing cannot replicate the experts of layer {numbers[ordinal]}: their "
                    "parameters differ between ranks. Give all experts the same adapters."
                )
            names = Counter(name for name, _ in sorted(set().union(*traits)))
            unlike = [
                f"some expert's {n} has its own class or scale" for n in names if names[n] > 1
            ]
            if reason := next(filter(None, [*additions, *unlike]), None):
                reasons[ordinal] = reason
    if reasons:
        warnings.warn(
            f"Layers {[numbers[ordinal] for ordinal in reasons]} are not balanced: "
            f"{reasons[min(reasons)]}, which a replica on another rank would lack. Remove it, or "
            "set spare_experts_per_rank=0.",
            MoeExtWarning,
            stacklevel=2,
        )
    return {ordinal: layer for ordinal, layer in layers.items() if ordinal not in reasons}


def price(
    layers: dict[int, Dispatch],
    chunks: Sequence[Chunk],
    topology: Topology,
    config: Config,
    nodes: tuple[int, ...],
) -> tuple[dict[int, Question], int]:
    """What a replica costs in each layer, and the room that the budget leaves. Collective."""
    experts = {ordinal: layer.experts.home[0] for ordinal, layer in layers.items()}
    largest = max(experts.values(), key=lambda e: sum(p.nbytes for p in e), default=None)
    most = room = 0
    with topology.failing_together():
        if largest is not None:
            spares = config.spare_experts_per_rank
            most, room = divide_budget(config.replica_memory_mb, largest, spares, len(nodes))
    settings, speeds = chunks[0].decoder.config, None
    # The weights may still be on the host, or offloaded.
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if config.balance_for == "time":
        timed = not (settings.deterministic_mode or torch.are_deterministic_algorithms_enabled())
        speeds = agree_on_speeds(
            config, topology, nodes, largest, device, timed, bool(settings.fp8)
        )
    granularity, modules = settings.recompute_granularity, set(settings.recompute_modules or ())
    recomputes = granularity == "full" or (granularity == "selective" and modules & {"moe", "mlp"})
    shards = topology.groups.tp.size() if settings.sequence_parallel else 1
    questions = {}
    for chunk in chunks:
        for layer in chunk.layers:
            if (expert := experts.get(layer.place.ordinal)) is None:
                continue
            near, far = speeds.transfer_times(expert) if speeds else (0, 0)
            # Only attention's projections are counted. On a CPU a transfer takes the same cores
            # as the layers do, so nothing hides it.
            blocks = chunk.decoder.layers[layer.place.sends_at : layer.place.position + 1]
            mixing = sum(p.numel() for block in blocks for p in block.parameters())
            mixing -= sum(p.numel() for p in layer.module.parameters())
            window = mixing * shards / sum(p.numel() for p in expert) * (device.type != "cpu")
            costs = Costs(nodes, near, far, 0, passes=4 if recomputes else 3, max_sent=most)
            questions[layer.place.ordinal] = Question(costs, window)
    return questions, room
