"""Replays vLLM's rollouts of a pretrained Granite MoE through Megatron at EP=2.

    python scripts/granite.py

It downloads the model (2.7 GB) from the Hugging Face hub, and runs it in fp32.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.mismatch import granite

if __name__ == "__main__":
    for name, figure in granite():
        print(f"{name:48}{figure}")
