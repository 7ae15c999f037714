#!/usr/bin/env bash
# serve.sh MODEL PORT [FLAG...]: a vLLM server on loopback that the loop can drive.
# $VLLM names the vllm command, which may belong to another environment than the trainer.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
flags=(--host 127.0.0.1 --port "$2" --dtype bfloat16 --enforce-eager --max-model-len auto)
flags+=(--enable-return-routed-experts --enable-prompt-tokens-details)
compgen -G "$1/token*" >/dev/null || flags+=(--skip-tokenizer-init)
if nvidia-smi -L >/dev/null 2>&1; then
  flags+=(--gpu-memory-utilization 0.3)  # the trainer needs the rest
else
  export PYTHONPATH=$here VLLM_CPU_KVCACHE_SPACE=1 VLLM_CPU_OMP_THREADS_BIND=nobind
  export TORCHDYNAMO_DISABLE=1  # or the first request waits for a C++ compiler
  flags+=(--worker-cls cpu_worker.Worker --block-size 32)
fi
# Development mode lets whoever reaches the port replace the weights and call the workers.
export VLLM_SERVER_DEV_MODE=1 VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo VLLM_NO_USAGE_STATS=1
exec "${VLLM:-vllm}" serve "$1" "${flags[@]}" "${@:3}"
