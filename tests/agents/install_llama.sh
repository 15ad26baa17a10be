#!/bin/sh
# Installs llama.cpp's server and a small model for test_llama.py, into .agents/llama.
# The model is published as safetensors, so llama_model.py converts it, in a venv of its own.
set -eu

SERVER=llama.cpp=9222
MODEL=HuggingFaceTB/SmolLM2-135M-Instruct

here=$(cd "$(dirname "$0")" && pwd)
llama=$(cd "$here/../.." && pwd)/.agents/llama
pins="$SERVER $MODEL $(cksum <"$here/llama_model.py")"

if [ "$(cat "$llama/installed" 2>/dev/null)" = "$pins" ]; then
    exit 0
fi

conda=$(command -v micromamba || command -v mamba || command -v conda) || {
    echo "llama.cpp is installed from conda-forge: put micromamba on PATH." >&2
    exit 1
}
rm -rf "$llama"
mkdir -p "$llama"
"$conda" create --yes --quiet --prefix "$llama/server" --override-channels -c conda-forge "$SERVER"

"${PYTHON:-python3}" -m venv "$llama/converter"
"$llama/converter/bin/python" -m pip install --quiet --disable-pip-version-check \
    gguf==0.19.0 huggingface_hub ml_dtypes safetensors
HF_HOME=$llama/converter/downloads HF_HUB_DISABLE_TELEMETRY=1 HF_HUB_DISABLE_IMPLICIT_TOKEN=1 \
    "$llama/converter/bin/python" -I "$here/llama_model.py" "$MODEL" "$llama/model.gguf"
rm -rf "$llama/converter"
echo "$pins" >"$llama/installed"
