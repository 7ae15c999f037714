"""`moe-ext check`."""

import re
from collections import Counter
from typing import Any

import click

from megatron_moe_ext.cli.output import (
    FEW,
    all_option,
    json_option,
    note,
    print_json,
    progress_bar,
    say,
)
from megatron_moe_ext.diagnosis.preflight import check_file, read_request
from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.models.shape import ModelShape, as_shape
from megatron_moe_ext.rollouts.readers.records import find_files

_LAYERS = re.compile(r"(\d{1,4})(?:-(\d{1,4}))?")
_VERDICTS = "ok", "FAULTY", "unreadable"  # by exit code


@click.command("check")
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@click.option("--model", metavar="DIR", help="A checkpoint folder, or just its config.json.")
@click.option("--model-layers", type=int, metavar="N", help="All layers, dense ones included.")
@click.option("--moe-layers", metavar="LIST", help="The layers that have a router.")
@click.option("--experts", type=int, metavar="N", help="The routed experts in each layer.")
@click.option("--topk", type=int, metavar="N", help="The routed experts for each token.")
@click.option("--hash-layers", metavar="LIST", help="Any MoE layers that route by token id.")
@click.option("--request", metavar="FILE", help="One reply's request, for its prompt and offset.")
@click.option("--start", type=int, metavar="N", help="The requests' start offset for routes.")
@all_option
@json_option
def command(
    files: tuple[str, ...],
    request: str | None,
    start: int | None,
    show_all: bool,
    as_json: bool,
    **model: Any,
) -> None:
    """Check files of rollouts, without Megatron or weights.

    FILE may also be a folder or a quoted glob pattern. Exits with 1 if routes are missing, repeat
    an expert, are out of range, are frozen over many tokens or do not fit the model, and with 2 if
    a file cannot be read. Routes are counted in (token, MoE layer) pairs. Shifted or stale routes
    can pass: `moe-ext replay` finds those.

    Without --model, a layer of zeros counts as dense, and SGLang's routes cannot be read. For an
    unknown family, give --model-layers, --moe-layers, --experts and --topk instead. A LIST counts
    from 0, and its ranges leave out their end: 1,3,5-8 means 1, 3, 5, 6 and 7.

    Replies do not repeat the start offset, and some lack the prompt. Give those with --start, or
    with --request and the saved JSON body. The offset -1 means the last prompt token.
    """
    files = tuple(file for name in files for file in _expanded(name))
    if request is not None and (len(files) > 1 or start is not None):
        raise MoeExtError("--request describes one reply. Pass it with one file and no --start.")
    shape = _shape(**model)
    prompts, start = (None, start) if request is None else read_request(request)
    reports: list[dict[str, Any]] = []
    for number, file in enumerate(files, 1):
        try:
            with progress_bar(f"Checking file {number} of {len(files)}"):
                reports.append({"file": file, **check_file(file, shape, prompts, start)})
        except MoeExtError as error:
            note(f"Error: {error}")
            reports.append({"file": file, "error": str(error)})
    status = max(map(_status, reports))
    if as_json:
        print_json({"ok": status == 0, "files": reports})
    else:
        _print(reports, show_all)
    raise SystemExit(status)


def _status(report: dict[str, Any]) -> int:
    return 2 if "error" in report else int(bool(report["faults"]))


def _expanded(name: str) -> list[str]:
    try:
        return find_files(name)
    except MoeExtError:
        return [name]  # to get its error among the other files' reports


def _shape(model: str | None, hash_layers: str | None, **sizes: Any) -> ModelShape | None:
    absent = [f"--{name.replace('_', '-')}" for name, value in sizes.items() if value is None]
    if len(absent) == len(sizes) and hash_layers is None:
        return None if model is None else as_shape(model)
    if model is not None:
        raise MoeExtError("--model and the flags that state a shape exclude each other. Pass one.")
    if absent:
        raise MoeExtError(f"The model's shape is incomplete. Add {' and '.join(absent)}.")
    moe = _layer_list("--moe-layers", sizes["moe_layers"])
    hashed = _layer_list("--hash-layers", hash_layers) if hash_layers else ()
    return as_shape(ModelShape(sizes["model_layers"], moe, sizes["experts"], sizes["topk"], hashed))


def _layer_list(flag: str, text: str) -> tuple[int, ...]:
    layers: list[int] = []
    for part in text.split(","):
        match = _LAYERS.fullmatch(part.strip())
        span = range(int(match[1]), int(match[2] or int(match[1]) + 1)) if match else None
        if not span:
            raise MoeExtError(
                f"{flag} is {text!r:.60}. Give layer numbers from 0 and ranges that leave out "
                "their end, such as 1,3,5-8 for the layers 1, 3, 5, 6 and 7."
            )
        layers += span
    return tuple(layers)


def _print(reports: list[dict[str, Any]], show_all: bool) -> None:
    """Faulty files hide the sound ones. Unreadable ones have had their error."""
    if reports[1:]:
        counts = sorted(Counter(map(_status, reports)).items(), reverse=True)
        say(f"{len(reports)} files: {', '.join(f'{n} {_VERDICTS[s]}' for s, n in counts)}\n")
    sound, faulty = ([r for r in reports if _status(r) == status] for status in (0, 1))
    shown = faulty + sound if show_all else (faulty or sound)[:FEW]
    for report in shown:
        _print_file(report)
    if others := len(faulty + sound) - len(shown):
        say(f"--all lists the other {others:,}.")


def _print_file(report: dict[str, Any]) -> None:
    beyond = report["out_of_range"]
    say(f"{report['file']}: {_VERDICTS[_status(report)]}")
    for fault in report["faults"]:
        say(f"  fault   {fault}")
    say("  format  {format}: {rollouts} rollouts, {tokens} tokens".format(**report))
    say("  shape   {layer_rows} layer rows ({layer_convention}), top-{topk}".format(**report))
    say("  routes  {missing} missing, {repeated} with a repeated expert".format(**report))
    in_range = "range not checked without --model" if beyond is None else f"{beyond} out of range"
    say(f"  ids     up to {report['max_id']}, {in_range}")
    if report["aborted"]:
        say("  note    {aborted} requests were aborted, and have no routes".format(**report))
    if report["declared"]:
        say("  note    {declared} tokens need no route, as before a start offset".format(**report))
