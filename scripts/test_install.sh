#!/usr/bin/env bash
# Installs the last commit into clean environments outside the checkout, from a built wheel and from
# its git URL. pip must leave a trainer's Megatron and torch in place, and the result must work.
. "$(dirname "$0")/_environment.sh"

install -e ".[megatron]"
checkout=$PWD scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
git clone --quiet . "$scratch/clone"
"$python" -m pip wheel --quiet --no-deps --wheel-dir "$scratch" "$scratch/clone"
cd "$scratch"
unset PYTHONPATH

packages_of() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
clean_pip() { clean/bin/python -m pip --disable-pip-version-check "$@"; }

pretend() {  # NAME VERSION. The metadata is all that pip knows of an installed package.
    rm -rf "$site/$1"-*.dist-info
    mkdir "$site/$1-$2.dist-info"
    printf 'Metadata-Version: 2.1\nName: %s\nVersion: %s\n' "$@" >"$site/$1-$2.dist-info/METADATA"
    touch "$site/$1-$2.dist-info/RECORD"
}

for source in "$scratch"/*.whl "git+file://$checkout"; do
    "$python" -m venv --clear clean
    site=$(packages_of clean/bin/python)
    pretend torch 2.5.0a0+fork
    for version in 0.16.0rc0 0.22.0.dev0+fork; do
        pretend megatron_core $version
        clean_pip install --quiet "$source"
        clean_pip list --format freeze | tr _ - >installed
        grep -Fx "megatron-core==$version" installed
        grep -Fx torch==2.5.0a0+fork installed
        [ $version != 0.16.0rc0 ] || clean_pip uninstall --quiet --yes megatron-moe-ext
    done

    # With only the declared dependencies.
    for name in verl swift slime miles nemo_rl megatron_lm; do
        clean/bin/python -c "import megatron_moe_ext.integrations.$name"
    done
    clean/bin/moe-ext run -- clean/bin/python -c \
        'import sitecustomize; assert "/clean/" in sitecustomize.__file__'
    clean/bin/moe-ext stats "$checkout/tests/data/statistics_v1" --report load.html >/dev/null

    # Then with the real Megatron and torch, behind the installed package on the path.
    rm -r "$site"/{torch,megatron_core}-*.dist-info
    packages_of "$python" >"$site/megatron.pth"
    timeout 300 clean/bin/moe-ext demo
done
