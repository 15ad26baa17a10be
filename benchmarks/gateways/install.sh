#!/bin/sh
# Installs the three hosts. They pin their dependencies, so each gets its own venv.
set -eu

ROOT=$(cd "$(dirname "$0")/../.." && pwd)

install() {
    VENV="$ROOT/.agents/gateways/$1"
    shift
    WANTED="$* $(cksum < "$ROOT/pyproject.toml")"
    if [ "$(cat "$VENV/.installed" 2>/dev/null)" != "$WANTED" ]; then
        "${PYTHON:-python3}" -m venv "$VENV"
        "$VENV/bin/python" -m pip install --quiet --disable-pip-version-check "$@" -e "$ROOT"
        echo "$WANTED" > "$VENV/.installed"
    fi
}

install nanobot nanobot-ai==0.5.0
install hermes 'hermes-agent[mcp]==0.19.0'
install langgraph langgraph==1.3.6 langchain==1.7.1 langchain-openai==1.8.11 \
    langchain-mcp-adapters fastapi uvicorn httpx
