#!/usr/bin/env bash
# Runs tests/trainers against the real trainers, each in an environment of its own. No GPU is used.
#
#   scripts/test_trainers.sh [verl] [swift] [slime] [miles] [nemo_rl] [megatron_lm]
#
# verl and ms-swift come from PyPI. The others are cloned from GitHub at the commits below, each
# with the Megatron that it pins, and are put on PYTHONPATH. Nothing is built.
#
# ENVS       is where the environments go (build/trainers). One that is there already is reused.
# CHECKOUTS  is where the clones go (build/checkouts). One that is there already is used as it is.
# PYTHON     makes the environments (python3; verl needs 3.10 to 3.12). For verl and ms-swift it
#            decides which megatron-core pip takes: 0.16 before Python 3.12, and 0.19 from then on.
#            NeMo-RL needs 3.13, which comes from micromamba if that is there, or is python3.13.
# TORCH      is installed where an environment has no torch (torch==2.13.0).
#
# Options for pytest go in PYTEST_ADDOPTS.
set -euo pipefail
cd "$(dirname "$0")/.."
checkouts=$(realpath -m "${CHECKOUTS:-build/checkouts}")
outside=$(mktemp -d)
trap 'rm -rf "$outside"' EXIT
ln -s "$PWD/tests" "$outside"

clone() {  # FOLDER REPOSITORY COMMIT [PATCH...]
    local folder=$checkouts/$1 patch
    if [ ! -d "$folder" ]; then
        # Under another name until it is whole, so that a failed attempt is not reused.
        rm -rf "$folder.part"
        git init --quiet "$folder.part"
        git -C "$folder.part" fetch --quiet --depth 1 "https://github.com/$2.git" "$3"
        git -C "$folder.part" checkout --quiet FETCH_HEAD
        for patch in "${@:4}"; do
            git -C "$folder.part" apply --quiet --3way "$patch"
        done
        mv "$folder.part" "$folder"
    fi
    echo "Using $folder at $(git -C "$folder" rev-parse --short HEAD). The tests are for ${3:0:9}."
}

make_environment() {  # TRAINER FOLDER
    if [ "$1" != nemo_rl ]; then
        "${PYTHON:-python3}" -m venv "$2"
    elif command -v micromamba >/dev/null; then  # its torch is a fraction of the size of PyPI's
        micromamba create --quiet --yes --prefix "$(realpath -m "$2")" -c conda-forge \
            python=3.13 pytorch-cpu pip
    else
        python3.13 -m venv "$2"
    fi
}

# The trainers come without their dependencies, most of which these tests never import.
slime_imports=("numpy<2" "transformers>=5" aiohttp httpx omegaconf pillow pybase64 ray six wandb)

[ $# -gt 0 ] || set -- verl swift slime miles nemo_rl megatron_lm
for trainer in "$@"; do
    package="" path="" beside="" module="" tests=$trainer
    case $trainer in
        verl)
            package="verl==0.9.1"
            # verl and ms-swift import a module that megatron-core 0.20 removed.
            imports=("megatron-core<0.20" "transformers>=5.5.3,!=5.6.0,<5.11" "tensordict==0.10.0"
                codetiming datasets fastapi hydra-core peft pillow ray uvicorn)
            ;;
        swift)
            package="ms-swift==4.6.0 mcore-bridge==1.6.5"
            imports=("megatron-core<0.20" "transformers>=5.5,<5.20" "datasets>=4,<4.8.5" "peft<0.21"
                "trl<1" dacite json-repair modelscope msgspec pillow scipy)
            ;;
        slime)
            clone slime THUDM/slime 624b824a898ab0ec1fcb4d373004c7f3852bf515
            clone slime-megatron NVIDIA/Megatron-LM 1dcf0dafa884ad52ffb243625717a3471643e087 \
                "$checkouts"/slime/docker/patch/latest/{megatron,megatron-sglang-aligned}.patch
            path=$checkouts/slime:$checkouts/slime-megatron
            imports=("${slime_imports[@]}")
            ;;
        miles)
            clone miles radixark/miles 31f1ca961a94cb860cec3b2dea34ec332bfa8f76
            clone miles-megatron radixark/Megatron-LM 2e64d788b67fe8155774200c87606e1e449c494b
            path=$checkouts/miles:$checkouts/miles-megatron tests=slime
            imports=("${slime_imports[@]}")
            ;;
        nemo_rl)
            clone nemo_rl NVIDIA-NeMo/RL 7ea279abfbeb698b092856d0dab61e7cf39bc909
            clone nemo_rl-megatron NVIDIA/Megatron-LM 14346b65a2d0790e451919858f7771078105c5f0
            path=$checkouts/nemo_rl:$checkouts/nemo_rl-megatron
            imports=("transformers>=5,<5.12" fastapi hydra-core nvidia-ml-py omegaconf pillow pyzmq
                ray six uvicorn)
            ;;
        megatron_lm)
            # The tag core_v0.16.1. Only the scripts and megatron.training come from the checkout.
            clone megatron_lm NVIDIA/Megatron-LM 55ac7082517c3878ae653c07c09c534b8aed49f6
            export MEGATRON_LM=$checkouts/megatron_lm
            beside=$MEGATRON_LM module=megatron_on_cpu
            imports=(megatron-core==0.16.1 "transformers>=5" six wandb)
            ;;
        *)
            echo "Unknown trainer '$trainer'." \
                "Pass verl, swift, slime, miles, nemo_rl, megatron_lm or nothing." >&2
            exit 2
            ;;
    esac
    env=${ENVS:-build/trainers}/$trainer
    python=$(realpath -m "$env")/bin/python
    [ -x "$python" ] || make_environment "$trainer" "$env"
    rm -rf build/lib  # or the wheel keeps the modules that an earlier build left there
    "$python" -m pip show --quiet torch 2>/dev/null || imports+=("${TORCH:-torch==2.13.0}")
    "$python" -m pip install --quiet . "pytest>=8" einops hypothesis tensorboard "${imports[@]}"
    # shellcheck disable=SC2086  # several requirements
    [ -z "$package" ] || "$python" -m pip install --quiet --no-deps $package
    # Outside the checkout, the installed integration checks its targets as the tests import the
    # trainer. That also fails where the trainer is absent, and where the tests would only skip.
    (cd "$outside" && PYTHONPATH=$beside:$path "$python" -W ignore -c "
import megatron_moe_ext.integrations.$trainer as integration, tests.trainers.${module:-test_$tests}
assert 'site-packages' in integration.__file__")
    PYTHONPATH=$path "$python" -m pytest --quiet "tests/trainers/test_$tests.py"
done
