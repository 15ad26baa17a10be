#!/bin/sh
# Installs the three hosts. They pin their dependencies, so each gets its own venv.
set -eu

install() {
    sh "$(dirname "$0")/../../tests/agents/install_venv.sh" gateways/"$@"
}

install nanobot nanobot-ai==0.5.0
install hermes 'hermes-agent[mcp]==0.19.0'
install langgraph langgraph==1.3.6 langchain==1.7.1 langchain-openai==1.8.11 \
    langchain-mcp-adapters fastapi uvicorn httpx
