"""Commands for the Pi and opencode of install_cli_agents.sh, kept to a scratch home."""

import json
import os
from pathlib import Path

from stallwatch import Command

BIN = Path(__file__).parents[2] / ".agents" / "cli" / "bin"
_OPENCODE_OFF = (
    "AUTOUPDATE CLAUDE_CODE DEFAULT_PLUGINS EXTERNAL_SKILLS LSP_DOWNLOAD MODELS_FETCH SHARE"
)


class Agent:
    def __init__(self, protocol, prefix, server, folder):
        self.protocol, self.server = protocol, server
        self.cwd, home = folder / "project", folder / "home"
        self.cwd.mkdir()
        home.mkdir()
        self.env = {"HOME": str(home), "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
        self.argv = [*prefix, *(self._pi(home) if protocol == "pi" else self._opencode())]

    def command(self, prompt, **options):
        return Command(
            self.argv, protocol=self.protocol, prompt=prompt, cwd=self.cwd, env=self.env, **options
        )

    def configure_opencode(self, **settings):
        config = json.loads(self.env.get("OPENCODE_CONFIG_CONTENT", "{}"))
        self.env["OPENCODE_CONFIG_CONTENT"] = json.dumps(config | settings)

    def _pi(self, home):
        provider = {
            "baseUrl": self.server.base_url,
            "api": "openai-completions",
            "apiKey": "unused",
            "models": [{"id": "scripted"}],
        }
        (home / "models.json").write_text(json.dumps({"providers": {"loopback": provider}}))
        self.env |= {
            "PI_CODING_AGENT_DIR": str(home),
            "PI_OFFLINE": "1",
            "PI_TELEMETRY": "0",
            "PI_SKIP_VERSION_CHECK": "1",
        }
        return [BIN / "pi", "--mode", "rpc", "--provider", "loopback", "--model", "scripted"]

    def _opencode(self):
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": self.server.base_url, "apiKey": "unused"},
            "models": {"scripted": {"limit": {"context": 100_000, "output": 1000}}},
        }
        self.configure_opencode(
            provider={"loopback": provider},
            enabled_providers=["loopback"],
            model="loopback/scripted",
            agent={"title": {"disable": True}},
            autoupdate=False,
            share="disabled",
            snapshot=False,
            experimental={"openTelemetry": False},
        )
        self.env |= {f"OPENCODE_DISABLE_{name}": "1" for name in _OPENCODE_OFF.split()}
        self.env |= {"OPENCODE_PURE": "1", "npm_config_offline": "true"}
        mode = ["acp"] if self.protocol == "acp" else ["run", "--format", "json"]
        return [BIN / "opencode", *mode]
