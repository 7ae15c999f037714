"""A balanced or a replayed step against a stock one, on a loopback of limited speed. Linux only.

Each speed runs in a network namespace of its own, so no other process's traffic is touched.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.steps import Figures, median, recomputed_pair, skewed_pair

TURNS = {80: 6, 320: 12, 1250: 24, 5000: 24, 20000: 24}  # by Mbit/s
PLOT = Path(__file__).parents[1] / "docs" / "links.png"
_SHAPED = (
    'ip link set lo up && tc qdisc add dev lo root tbf rate "$1"mbit burst "$2"kb latency 2s && '
    'shift 2 && exec "$@"'
)


def _shaped(rate: int, pair: str, turns: int) -> Any:
    shaped = ["sh", "-c", _SHAPED, "sh", str(rate), str(max(128, rate // 8))]
    command = [*shaped, sys.executable, "-W", "ignore", "-m", __name__, pair, str(turns)]
    namespace = ["unshare", "--map-root-user", "--net"]
    output = subprocess.check_output([*namespace, *command], text=True, timeout=900)
    return json.loads(output.splitlines()[-1])


def _measure(rate: int) -> tuple[np.ndarray, float]:
    seconds, sent = _shaped(rate, "skewed", TURNS[rate])
    return np.array(seconds), sent


def dispatch() -> Figures:
    links = {"the free loopback": recomputed_pair(60), "320 Mbit/s": _shaped(320, "recomputed", 12)}
    return [
        (
            f"Replayed over stock on {link}",
            f"{median(np.divide(on, off), '.3f')} of {np.median(off) * 1000:.0f} ms",
        )
        for link, (off, on) in links.items()
    ]


def _plot(seconds: dict[int, np.ndarray]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.5, 3.2), layout="constrained")
    axes, medians = figure.subplots(), np.array([np.median(s, axis=1) for s in seconds.values()])
    axes.loglog(list(seconds), medians[:, 0], "o-", color="0.5", label="Stock")
    axes.loglog(list(seconds), medians[:, 1], "x--", color="C0", label="Balanced")
    axes.set(xlabel="Link speed (Mbit/s)", ylabel="Step (s)")
    axes.set_xticks(list(seconds), map(str, seconds))
    axes.set_yticks([0.5, 1, 2, 4], ["0.5", "1", "2", "4"])
    axes.minorticks_off()
    axes.legend(frameon=False)
    figure.savefig(PLOT, dpi=110)


def run() -> Figures:
    results = {rate: _measure(rate) for rate in TURNS}
    _plot({rate: seconds for rate, (seconds, _) in results.items()})
    return [
        (
            f"Balanced over stock at {rate} Mbit/s, {sent / 1e6:.0f} MB sent",
            f"{median(on / off, '.3f')} of {np.median(off) * 1000:.0f} ms",
        )
        for rate, ((off, on), sent) in results.items()
    ]


if __name__ == "__main__":
    pair = {"skewed": skewed_pair, "recomputed": recomputed_pair}[sys.argv[1]]
    print(json.dumps(pair(int(sys.argv[2]))))
