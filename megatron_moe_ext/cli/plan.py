"""`moe-ext plan`: a placement for an inference engine, from recorded load."""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import get_args

import click
import numpy as np

from megatron_moe_ext.checks import MAX_LAYERS, MAX_RANKS, MAX_SLOTS
from megatron_moe_ext.cli.options import PATH, count_option
from megatron_moe_ext.cli.output import json_option, note, print_json, protect_input, say
from megatron_moe_ext.cli.stats import (
    model_layers_option,
    partial_source,
    range_option,
    read_source,
    steps_option,
)
from megatron_moe_ext.errors import MoeExtError, naming
from megatron_moe_ext.loads import model_load, peak_over_mean
from megatron_moe_ext.placement.dispatch import Dispatch, Rule
from megatron_moe_ext.placement.formats import FORMATS, read_contents, rule_for, writer_for
from megatron_moe_ext.placement.placement import Placement, from_contents
from megatron_moe_ext.placement.planner import plan_placement
from megatron_moe_ext.stats.health import lacking_text
from megatron_moe_ext.stats.statistics import Statistics, sound_counts


@click.command("plan")
@click.argument("source", metavar="LOAD", type=PATH)
@count_option("--ranks", "The engine's EP size.", most=MAX_RANKS, required=True)
@count_option(
    "--slots",
    "Expert slots on all ranks together. By default, those of --previous or the fewest that fit.",
    most=MAX_SLOTS,
)
@count_option("--nodes", "The engine's nodes. By default, the fewest with at most 8 ranks each.")
@count_option("--groups", "Groups of consecutive experts, each kept on one of --nodes.", default=1)
@click.option(
    "--dispatch",
    type=click.Choice(get_args(Rule)),
    help="How the engine picks a replica: the nearest, one for each rank, or evenly. By default, "
    "as the engine of --format does. Give even for SGLang without an all-to-all back end.",
)
@count_option("--tp-size", "vllm-ascend's tensor parallel size.", default=1)
@click.option("--previous", type=PATH, help="Start from this placement, and move few slots.")
@steps_option
@click.option(
    "--layers",
    metavar="START-STOP",
    help="The MoE layers are START to STOP - 1. Give it if one has no load in an SGLang file, "
    "because it then looks dense.",
)
@model_layers_option
@count_option(
    "--mtp-layers",
    "MTP layers that the engine runs. They keep their rows of --previous, or get even ones.",
    least=0,
    most=MAX_LAYERS,
    default=0,
)
@click.option("--output", "-o", type=PATH, help="Write the plan, and print the engine's flags.")
@click.option(
    "--format",
    type=click.Choice(list(FORMATS)),
    default="sglang",
    help="The engine to plan for. --output is .yaml for trtllm and else .json, or .pt for sglang.",
)
@click.option("--allow-partial", is_flag=True, help="Plan from counts that seem to lack ranks.")
@json_option
def command(
    source: Path,
    ranks: int,
    slots: int | None,
    nodes: int | None,
    groups: int,
    dispatch: Rule | None,
    tp_size: int,
    previous: Path | None,
    steps: str | None,
    layers: str | None,
    model_layers: int | None,
    mtp_layers: int,
    output: Path | None,
    format: str,
    allow_partial: bool,
    as_json: bool,
) -> None:
    """Plan where an inference engine keeps its experts.

    LOAD is a run log, a statistics folder or an SGLang recording. Steps whose routes did not
    belong to them are left out. The imbalance is the busiest rank's load over the mean, and 1 is
    even. The plan is compared with --previous, in any format, or else with the experts in order.
    """
    protect_input(source, output)
    engine = writer_for(output, format)
    with _in_flags(previous):
        choice = Dispatch.checked(rule_for(format, dispatch), ranks, nodes, tp_size)
    statistics = read_source(source, steps, model_layers)
    if not allow_partial and (doubt := partial_source(statistics)):
        raise MoeExtError(f"{source}: {doubt} If they really are idle, give --allow-partial.")
    if lacking := lacking_text(statistics):
        note(f"Warning: {lacking}")
    load, moe_layers = _moe_rows(statistics, range_option("--layers", layers))
    experts, model_layers = load.shape[1], statistics.num_model_layers
    old = None
    if previous:
        old, load = _previous(previous, ranks, load, moe_layers, model_layers, mtp_layers)
        moe_layers, model_layers = old.layers or moe_layers, old.num_model_layers
    slots = slots or (old.slot_to_expert.shape[1] if old else experts + -experts % ranks)
    with _in_flags(previous):
        new = plan_placement(
            load,
            num_ranks=ranks,
            num_slots=slots,
            num_nodes=nodes,
            num_groups=groups,
            previous=old,
            num_mtp_layers=mtp_layers,
            dispatch=choice.rule,
            tp_size=tp_size,
        )
    if new.num_experts > experts and output and format != "ascend":
        raise MoeExtError(f"{previous} has shared experts in its slots. Give --format ascend.")
    new, table = new.with_layers(moe_layers, model_layers), new.slot_to_expert
    flags = needs = None
    if output:
        with naming(f"--format {format}"):
            new.save(output, format)
        note(f"Wrote {output} in the {format} format")
        flags, needs = engine.launch(new, output.absolute(), choice)

    def imbalance(placement: Placement) -> np.ndarray:
        return placement.imbalance(load, dispatch=choice.rule, num_nodes=nodes, tp_size=tp_size)

    after = imbalance(new)
    before, moved = (
        (imbalance(old), int((table != old.slot_to_expert).sum())) if old else _in_order(new, load)
    )
    if as_json:
        print_json(
            {
                "layers": moe_layers,
                "num_experts": experts,
                "num_ranks": ranks,
                "num_slots": slots,
                "num_nodes": choice.nodes,
                "dispatch": choice.rule,
                "imbalance_before": before.mean(),
                "imbalance_after": after.mean(),
                "slots_moved": moved,
                "moved_fraction": moved / table.size,
                "num_mtp_layers": len(new.mtp_rows),
                "engine_flags": flags,
                "engine_note": needs,
            }
        )
        return
    say(
        f"The plan takes the imbalance from {before.mean():.3f} to {after.mean():.3f}, and in the "
        f"worst layer from {before.max():.3f} to {after.max():.3f}.\n"
        f"Slots moved: {moved:,} of {table.size:,} ({moved / table.size:.1%}), against "
        f"{previous or 'the experts in order'}.\n\n"
        f"{len(moe_layers)} layers from {moe_layers[0]} to {moe_layers[-1]}, {experts} experts, "
        f"{slots} slots on {ranks} ranks.\nThe plan and its figures are for {choice.describe()}."
    )
    if count := len(new.mtp_rows):
        kept = len(old.mtp_rows) if old else 0
        say(f"MTP layers: {kept} kept as they were, {count - kept} added for even load.")
    if flags:
        say(f"\nStart the engine with:\n  {shlex.join(flags)}\n{needs}")
    else:
        say("\nNothing was written. Give -o FILE to save the plan.")


@contextmanager
def _in_flags(previous: Path | None) -> Iterator[None]:
    """Let the planner's errors name this command's flags instead of its own arguments."""
    try:
        yield
    except MoeExtError as error:
        message = re.sub(r"\bnum_(ranks|slots|nodes|groups)\b", r"--\1", str(error))
        message = message.replace("tp_size", "--tp-size")
        raise MoeExtError(re.sub("^previous", lambda _: str(previous), message)) from None


def _previous(
    path: Path,
    ranks: int,
    load: np.ndarray,
    layers: tuple[int, ...],
    model_layers: int | None,
    mtp_layers: int,
) -> tuple[Placement, np.ndarray]:
    """The placement in `path`, and `load` with zeros for the MoE layers that only it names.

    The engine would stop at a layer that the new file lacks.
    """
    found = read_contents(path)
    if found.layers:
        named = [layer for layer in found.layers if layer < (model_layers or MAX_LAYERS)]
        wanted = sorted({*named, *layers})
        load = model_load(load, layers, model_layers or wanted[-1] + 1)[wanted]
        layers = tuple(wanted)
    elif found.num_model_layers is None:
        # A vllm-ascend map need not have the MTP rows that this plan is to have.
        mtp_layers = min(mtp_layers, max(len(found.table) - len(load), 0))
    experts = None if found.distinct else load.shape[1]  # vllm-ascend's may have shared ones too.
    with naming(path):
        return from_contents(found, ranks, experts, layers, model_layers, mtp_layers), load


def _moe_rows(statistics: Statistics, chosen: range | None) -> tuple[np.ndarray, tuple[int, ...]]:
    """The load `[MoE layers, experts]`, and those layers' numbers."""
    load = sound_counts(statistics).sum(0)
    if chosen is None:
        return load, statistics.row_layers
    # Planning only some MoE layers would shift the rest in formats that go by position.
    for layer in statistics.row_layers:
        if layer not in chosen:
            raise MoeExtError(
                f"--layers leaves out layer {layer}, which has load. Give all MoE layers, or leave "
                "the option out. STOP is not included."
            )
    count = statistics.num_model_layers or statistics.row_layers[-1] + 1
    if chosen.stop > count:
        raise MoeExtError(
            f"--layers goes up to layer {chosen[-1]}, but the model has {count} layers. Count "
            "from 0, and give --model-layers where LOAD does not record it."
        )
    return model_load(load, statistics.row_layers, count)[chosen.start : chosen.stop], tuple(chosen)


def _in_order(new: Placement, load: np.ndarray) -> tuple[np.ndarray, int]:
    """The imbalance `[layers]` of experts in order, and how many slots of `new` need a move."""
    table, ranks = new.slot_to_expert, new.num_ranks
    home = np.arange(new.num_experts) * ranks // new.num_experts
    before = peak_over_mean(load @ (home[:, None] == np.arange(ranks)))
    return before, int((home[table] != np.arange(table.shape[1]) * ranks // table.shape[1]).sum())
