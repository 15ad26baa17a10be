#!/bin/sh
# Install the pinned programs that tests/agents runs, into .agents/cli.
# Pi needs Node 22.19 or later. If the one on PATH is older, conda-forge's is installed beside them.
set -eu

PI=@earendil-works/pi-coding-agent@1.10.0
OPENCODE=opencode-ai@1.19.5
CLAUDE=@anthropic-ai/claude-code@2.1.358
CODEX=@openai/codex@0.177.3
GEMINI=@google/gemini-cli@0.72.0
NODE='nodejs>=22.19,<23'

root=$(cd "$(dirname "$0")/../.." && pwd)/.agents
cli=$root/cli
pins="$PI $OPENCODE $CLAUDE $CODEX $GEMINI"

new_enough() {
    "$1" -e 'const [major, minor] = process.versions.node.split(".").map(Number);
        process.exit(major > 22 || (major === 22 && minor >= 19) ? 0 : 1)' 2>/dev/null
}

if [ "$(cat "$cli/installed" 2>/dev/null)" = "$pins" ] && new_enough "$cli/bin/node"; then
    exit 0
fi

if new_enough node; then
    node=$(command -v node)
else
    node=$root/node/bin/node
    if ! new_enough "$node"; then
        conda=$(command -v micromamba || command -v mamba || command -v conda) || {
            echo "Pi needs Node 22.19 or later: put one on PATH, or install micromamba." >&2
            exit 1
        }
        "$conda" create --yes --quiet --prefix "$root/node" --override-channels -c conda-forge "$NODE"
    fi
fi

rm -rf "$cli"
mkdir -p "$cli/bin"
ln -s "$node" "$cli/bin/node"
PATH=$(dirname "$node"):$PATH
# The only install script that is needed is opencode's, which links the binary for this platform.
npm install --prefix "$cli" --ignore-scripts --no-audit --no-fund --no-package-lock \
    --no-update-notifier --loglevel error "$PI" "$OPENCODE" "$CLAUDE" "$CODEX" "$GEMINI"
(cd "$cli/node_modules/opencode-ai" && node postinstall.mjs)
for program in pi opencode codex gemini; do
    ln -s "../node_modules/.bin/$program" "$cli/bin/"
done
set -- "$cli"/node_modules/@anthropic-ai/claude-code-*/claude
ln -s "$1" "$cli/bin/claude"
echo "$pins" >"$cli/installed"
