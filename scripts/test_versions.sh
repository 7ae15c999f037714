#!/usr/bin/env bash
# Runs the layout tests on the last patch of each minor release of megatron-core, from 0.16 to the
# newest. Releases after 0.16 need Python 3.12.
. "$(dirname "$0")/_environment.sh"

install -e ".[test]"
available=$("$python" -m pip index versions megatron-core 2>/dev/null | sed -n 's/^Available.*: //p')
# They come newest first.
versions=$(tr -d , <<<"$available" | xargs -n 1 | awk -F . '$2 >= 16 && !seen[$2]++' | sort -V)
[ -n "$versions" ] || { echo "pip lists no megatron-core from 0.16 on." >&2; exit 2; }

status=0
for version in $versions; do
    folder=$PWD/build/megatron-core/$version
    install --no-deps --upgrade --target "$folder" "megatron-core==$version"
    PYTHONPATH=$folder "$python" -m pytest --quiet --disable-warnings \
        tests/distributed/test_{layouts,balancing,megatron_patches}.py >"$folder.log" || status=1
    echo "megatron-core $version: $(tail -n 1 "$folder.log")"
done
[ $status = 0 ] || echo "The logs are in build/megatron-core." >&2
exit $status
