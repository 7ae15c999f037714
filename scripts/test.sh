#!/usr/bin/env bash
# Installs the package into .venv and runs the tests in two processes. Arguments go to pytest, so
# `-n 0` runs them in one, and `-m slow` runs the long ones that are otherwise left out.
. "$(dirname "$0")/_environment.sh"

install -e ".[test]"
"$python" -m pytest --quiet --numprocesses 2 --dist worksteal -m "not slow" "$@"
