#!/usr/bin/env bash
# Installs the package into .venv and runs the tests. Arguments go to pytest.
. "$(dirname "$0")/_environment.sh"

install -e ".[test]"
"$python" -m pytest --quiet "$@"
