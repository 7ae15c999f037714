"""`moe-ext compare`."""

from typing import Any

import click

from megatron_moe_ext.cli.output import all_option, json_option, print_json, print_top, say


@click.command("compare")
@click.argument("a")
@click.argument("b")
@click.option(
    "--tolerance",
    type=float,
    help="The largest relative error that counts as equal. [default: 1e-4, or 0.03 if a tensor has "
    "16 bits or fewer]",
)
@all_option
@json_option
def command(a: str, b: str, tolerance: float | None, show_all: bool, as_json: bool) -> None:
    """Find where the tensor dumps in folders A and B diverge.

    Each is a run's folder, or a folder that holds one run, from this plugin or from SGLang.
    Dumps are paired by step, layer, name and tags. Layer dumps are aligned token by token, so the
    parallel sizes may differ. Other dumps are paired by rank and order, and shards are not joined.

    A row is a token, or a vector along the last axis. Its relative error is |a - b| / max(|a|,
    |b|) in the Euclidean norm. No tolerance excuses a NaN, unequal integers, another shape, or a
    tensor or token that one run lacks. Exits with 1 if the runs differ.
    """
    from megatron_moe_ext.debug.compare import compare_dumps  # keeps torch out of --help

    result = compare_dumps(a, b, tolerance)
    if as_json:
        print_json(result)
    else:
        _print(result, show_all)
    raise SystemExit(0 if result["equal"] else 1)


def _print(result: dict[str, Any], show_all: bool) -> None:
    first, differences = result["first"], result["differences"]
    if first is None:
        say(f"All {result['compared']} tensors agree within {result['tolerance']:g}.")
        return
    layer = "" if first["layer"] is None else f", layer {first['layer']}"
    say(f"First divergence: step {first['step']}{layer}, {_name(first)}: {_fault(first)}.")
    if first["tokens"]:
        listed = " ".join(f"{sequence}:{position}" for sequence, position in first["tokens"])
        more = first["rows"] - len(first["tokens"])
        say(f"Tokens (sequence:position): {listed}" + (f" and {more} more" if more else ""))
    say()
    rows = [
        (_name(d), d["step"], "-" if d["layer"] is None else d["layer"], d["rows"], _fault(d))
        for d in differences
    ]
    print_top(["Earliest first", "Step", "Layer", "Rows that differ", "How"], rows, show_all)


def _name(difference: dict[str, Any]) -> str:
    return " ".join([difference["name"], *(f"{k}={v}" for k, v in difference["tags"].items())])


def _fault(difference: dict[str, Any]) -> str:
    error, detail = difference["max_error"], difference["detail"]
    if difference["kind"] != "values":
        return str(detail)
    fault = "values differ" if error is None else f"relative error {error:.2g}"
    return f"{fault} ({detail})" if detail else fault
