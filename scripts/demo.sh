#!/usr/bin/env bash
# Installs the package into .venv and runs `moe-ext demo`.
. "$(dirname "$0")/_environment.sh"

install -e ".[megatron]"
"$python" -m megatron_moe_ext demo "$@"
