#!/bin/sh
# Installs hermes-agent for test_hermes.py. It pins its dependencies, so it gets its own venv.
set -eu

VERSION=0.19.0
ROOT=$(cd "$(dirname "$0")/../.." && pwd)
VENV="$ROOT/.agents/hermes"
STAMP="$VENV/.installed"
WANTED="$VERSION $(cksum < "$ROOT/pyproject.toml")"

if [ "$(cat "$STAMP" 2>/dev/null)" != "$WANTED" ]; then
    "${PYTHON:-python3}" -m venv "$VENV"
    "$VENV/bin/python" -m pip install --quiet --disable-pip-version-check \
        "hermes-agent==$VERSION" -e "$ROOT"
    echo "$WANTED" > "$STAMP"
fi
