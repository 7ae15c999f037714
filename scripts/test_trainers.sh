#!/usr/bin/env bash
# Runs tests/trainers against verl and ms-swift from PyPI, each in an environment of its own.
#
#   scripts/test_trainers.sh [verl] [swift]
#
# PYTHON  makes the environments (python3; verl needs 3.10 to 3.12). It decides which
#         megatron-core pip takes: 0.16 before Python 3.12, and 0.19 from then on.
# ENVS    is where they go (build/trainers). One that is there already is reused.
# TORCH   is the torch requirement (torch==2.13.0). No GPU is used.
set -euo pipefail
cd "$(dirname "$0")/.."

[ $# -gt 0 ] || set -- verl swift
for trainer in "$@"; do
    # The trainers come without their dependencies, most of which these tests never import.
    case $trainer in
        verl)
            packages=(verl==0.9.1)
            imports=("transformers>=5.5.3,!=5.6.0,<5.11" "tensordict==0.10.0" codetiming datasets
                hydra-core peft pillow ray)
            ;;
        swift)
            packages=(ms-swift==4.6.0 mcore-bridge==1.6.5)
            imports=("transformers>=5.5,<5.20" "datasets>=4,<4.8.5" "peft<0.21" "trl<1" dacite einops
                json-repair modelscope msgspec pillow scipy tensorboard)
            ;;
        *)
            echo "Unknown trainer '$trainer'. Pass verl, swift or nothing." >&2
            exit 2
            ;;
    esac
    env=${ENVS:-build/trainers}/$trainer
    [ -x "$env/bin/python" ] || "${PYTHON:-python3}" -m venv "$env"
    # Both trainers import a module that megatron-core 0.20 removed.
    "$env/bin/python" -m pip install --quiet "${TORCH:-torch==2.13.0}" "megatron-core<0.20" \
        -e ".[test]" "${imports[@]}"
    "$env/bin/python" -m pip install --quiet --no-deps "${packages[@]}"
    "$env/bin/python" -m pytest --quiet "tests/trainers/test_$trainer.py"
done
