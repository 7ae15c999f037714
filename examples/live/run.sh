#!/usr/bin/env bash
# Starts vLLM, runs `moe-ext train configs/live.yaml` or the given command, and stops vLLM again.
# $MODEL is the folder to serve, and $VLLM the vllm command. The server's output goes to vllm.log.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
port=${PORT:-8417}
[ $# -gt 0 ] || set -- moe-ext train "$root/configs/live.yaml"

fail() { echo "Error: $1" >&2; exit 2; }
listens() { (: <"/dev/tcp/127.0.0.1/$port") 2>/dev/null; }
healthy() { curl --silent --fail --noproxy '*' --max-time 5 "http://127.0.0.1:$port/health" >/dev/null; }

command -v "${VLLM:-vllm}" >/dev/null || fail "vllm is not installed. Install it, or set VLLM to its path."
! listens || fail "Port $port is taken. Stop the server that listens there."
trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT
"$root/examples/live/serve.sh" "${MODEL:-$root/megatron_moe_ext/demo/qwen3moe_dense0}" "$port" >vllm.log 2>&1 &
echo "Starting vLLM" >&2
until healthy; do
  kill -0 $! 2>/dev/null && ((SECONDS < 900)) || fail "vLLM did not start. vllm.log has its output."
  sleep 1
done
"$@" &  # in the background, so that a signal ends the script at once
wait $!
