# Sourced by the other scripts. It makes the environment $VENV (.venv) with $PYTHON (python3) unless
# it exists, and gives it the tested torch unless it has one.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

VENV=${VENV:-.venv}
[ -x "$VENV/bin/python" ] || "${PYTHON:-python3}" -m venv "$VENV"
python=$(cd "$VENV" && pwd)/bin/python

install() { "$python" -m pip install --quiet --disable-pip-version-check "$@"; }

echo "Installing into $VENV" >&2
"$python" -m pip show --quiet torch 2>/dev/null || install torch==2.13.0
