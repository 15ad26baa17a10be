#!/bin/sh
# Installs the frameworks for framework_trials.py. Their pins conflict, so each gets a venv.
set -eu

install() {
    sh "$(dirname "$0")/install_venv.sh" frameworks/"$@"
}

install dspy dspy==3.5.1
install smolagents 'smolagents[openai]==1.26.0'
install agno 'agno[openai]==3.1.10'
install strands 'strands-agents[openai]==1.70.0'
install google-adk google-adk==2.17.1 litellm
install autogen autogen-agentchat==0.7.5 'autogen-ext[openai]==0.7.5'
install llama-index llama-index-core==0.14.26 llama-index-llms-openai-like==0.8.1
install crewai crewai==1.15.44
