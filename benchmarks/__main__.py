"""`python -m benchmarks`: prints the figures of docs/background/benchmarks.md."""

import os
import pkgutil
import subprocess
import sys
import warnings
from pathlib import Path

import click

PEERS = Path(__file__).parents[1] / "build" / "peers"
SECTIONS = {
    "mismatch": "mismatch:small_models",
    "granite": "mismatch:granite",
    "verdict": "mismatch:sound_files",
    "long-rollout": "mismatch:long_rollout",
    "replay": "steps:replay",
    "dispatch": "links:dispatch",
    "preparation": "preparation:run",
    "imbalance": "imbalance:run",
    "clusters": "clusters:run",
    "planning": "planning:run",
    "balancing": "steps:balancing",
    "large-experts": "steps:large_experts",
    "links": "links:run",
    "placement": "placement:run",
    "reading": "reading:run",
    "run-log": "run_log:run",
}


@click.command()
@click.argument("section", required=False, type=click.Choice(list(SECTIONS)))
@click.option(
    "--loads",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A folder with r1_1k1k.pt and r1_8k1k.pt. Their figures are left out without it.",
)
def main(section: str | None, loads: Path | None) -> None:
    """Run one section, or all of them. Peers' wheels are fetched into build/peers."""
    if section is None:  # a process each, since the no-GPU backend stays on once enabled
        command = [sys.executable, "-m", "benchmarks", *sys.argv[1:]]
        sys.exit(max([subprocess.run([*command, name]).returncode != 0 for name in SECTIONS]))
    print(f"\n# {section}", flush=True)
    if section in ("placement", "planning") and loads is None:
        return print("Needs --loads.")
    os.environ["OMP_NUM_THREADS"] = "1"  # for peers too; a forked rank does not survive more
    warnings.simplefilter("ignore")  # Megatron's advice on settings
    arguments = {"preparation": [PEERS], "placement": [loads, PEERS]}
    arguments |= dict.fromkeys(["imbalance", "clusters", "planning"], (loads,))
    run = pkgutil.resolve_name(f"benchmarks.{SECTIONS[section]}")
    for name, figure in run(*arguments.get(section, [])):
        print(f"{name:56}{figure}")


if __name__ == "__main__":
    main()
