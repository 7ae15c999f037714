#!/usr/bin/env bash
# Installs a built wheel, then the last commit by its git URL, and runs the demo from each outside
# the checkout.
. "$(dirname "$0")/_environment.sh"

install -e ".[megatron]"
checkout=$PWD scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
git clone --quiet . "$scratch/clone"
"$python" -m pip wheel --quiet --no-deps --wheel-dir "$scratch" "$scratch/clone"
cd "$scratch"
for source in "$scratch"/*.whl "git+file://$checkout"; do
    rm -rf site
    install --no-deps --target site "$source"
    # A regular package on the path wins over the editable one, so a missing file fails here.
    export PYTHONPATH=$scratch/site
    "$python" -c 'import megatron_moe_ext as ext; assert "/site/" in ext.__file__'
    timeout 300 site/bin/moe-ext demo
done
