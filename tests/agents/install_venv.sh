#!/bin/sh
# install_venv.sh FOLDER PACKAGE...
# Makes a venv in .agents/FOLDER with those packages and stallwatch, unless it is up to date.
set -eu

root=$(cd "$(dirname "$0")/../.." && pwd)
venv=$root/.agents/$1
shift
wanted="$* $(cksum < "$root/pyproject.toml")"

if [ "$(cat "$venv/.installed" 2>/dev/null)" != "$wanted" ]; then
    "${PYTHON:-python3}" -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check "$@" -e "$root"
    echo "$wanted" > "$venv/.installed"
fi
