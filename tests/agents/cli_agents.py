"""Commands for the programs of install_cli_agents.sh, kept to a scratch home."""

import json
import os
from pathlib import Path

from stallwatch import Command

BIN = Path(__file__).parents[2] / ".agents" / "cli" / "bin"
_OPENCODE_OFF = (
    "AUTOUPDATE CLAUDE_CODE DEFAULT_PLUGINS EXTERNAL_SKILLS LSP_DOWNLOAD MODELS_FETCH SHARE"
)
_CLAUDE_OFF = (
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC DISABLE_AUTOUPDATER DISABLE_TELEMETRY "
    "DISABLE_ERROR_REPORTING"
)
_CODEX_CONFIG = """
model = "scripted"
model_provider = "loopback"
approval_policy = "never"
sandbox_mode = "danger-full-access"
check_for_update_on_startup = false
web_search = "disabled"
analytics.enabled = false
feedback.enabled = false
otel = {{ exporter = "none", trace_exporter = "none", metrics_exporter = "none" }}
features = {{ plugins = false, apps = false }}

[model_providers.loopback]
name = "loopback"
base_url = "{url}"
wire_api = "responses"
env_key = "LOOPBACK_KEY"
"""
# Each program's tool for running a command, and that tool's argument.
_SHELLS = {
    "claude": ("Bash", "command"),
    "codex": ("exec_command", "cmd"),
    "gemini": ("run_shell_command", "command"),
}


class Agent:
    """`name` is a protocol, or "gemini". Under "acp" the program is opencode."""

    def __init__(self, name, prefix, server, folder):
        self.name, self.prefix, self.server = name, prefix, server
        self.protocol = "acp" if name == "gemini" else name
        self.cwd, home = folder / "project", folder / "home"
        self.cwd.mkdir()
        home.mkdir()
        self.env = {"HOME": str(home), "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
        set_up = getattr(self, "_opencode" if name == "acp" else f"_{name}")
        self.argv = [*prefix, *set_up(home)]

    def shell(self, command):
        """The words that make the model run a command."""
        tool, key = _SHELLS.get(self.name, ("bash", "command"))
        more = {"yield_time_ms": 30_000} if self.name == "codex" else {"description": "A step"}
        return f"model:tool={tool} {json.dumps({key: command, **more})}"

    def command(self, prompt, **options):
        return Command(
            self.argv, protocol=self.protocol, prompt=prompt, cwd=self.cwd, env=self.env, **options
        )

    def ask_before_commands(self):
        if self.name == "claude":
            self.argv[-1] = "--permission-prompt-tool=stdio"
        elif self.name == "codex":
            rules = Path(self.env["CODEX_HOME"], "rules")
            rules.mkdir()
            (rules / "ask.rules").write_text('prefix_rule(pattern=["touch"], decision="prompt")')
            self.argv += ["-c", 'approval_policy="on-request"']
        else:
            self.argv[-1] = "default"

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

    def _opencode(self, home):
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

    def _claude(self, home):
        self.env |= dict.fromkeys(_CLAUDE_OFF.split(), "1")
        self.env |= {"ANTHROPIC_BASE_URL": self.server.url, "ANTHROPIC_API_KEY": "unused"}
        flags = "-p --verbose --input-format stream-json --output-format stream-json"
        return [BIN / "claude", *flags.split(), "--include-partial-messages", "--allowedTools=Bash"]

    def _codex(self, home):
        (home / "config.toml").write_text(_CODEX_CONFIG.format(url=self.server.base_url))
        self.env |= {"CODEX_HOME": str(home), "LOOPBACK_KEY": "unused"}
        return [BIN / "codex", "app-server"]

    def _gemini(self, home):
        settings = {
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
            "privacy": {"usageStatisticsEnabled": False},
            "telemetry": {"enabled": False},
            "tools": {"useRipgrep": False},
        }
        (home / ".gemini").mkdir()
        (home / ".gemini" / "settings.json").write_text(json.dumps(settings))
        self.env |= {
            "GEMINI_API_KEY": "unused",
            "GOOGLE_GEMINI_BASE_URL": self.server.url,
            "GEMINI_CLI_TRUST_WORKSPACE": "true",
            "GEMINI_CLI_NO_RELAUNCH": "true",
            "GEMINI_TELEMETRY_ENABLED": "false",
        }
        return [BIN / "gemini", "--acp", "--model", "scripted", "--approval-mode", "yolo"]
