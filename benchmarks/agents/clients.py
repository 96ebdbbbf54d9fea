"""Sets up each agent as docs/clients.md says, with its telemetry and updates off."""

import json
import subprocess
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

NOTE = "The gate code is osprey-52."
_DEADLINE_SECONDS = 300


@dataclass
class Agent(ABC):
    modules: Path  # npm's node_modules
    home: Path
    url: str
    model: str
    context: int  # only Codex is told, so the others find out from an overflow

    def ask(self, text: str, *, is_follow_up: bool) -> str:
        """Gives the agent one message in its work folder, and returns all that it prints."""
        (scratch := self.home / "tmp").mkdir(exist_ok=True)
        variables = {"HOME": str(self.home), "TMPDIR": str(scratch), "PATH": "/usr/bin:/bin"}
        done = subprocess.run(
            [*self.command(is_follow_up=is_follow_up), text],
            env=variables | self.set_up(),
            cwd=self.home / "work",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=_DEADLINE_SECONDS,
        )
        return done.stdout

    @abstractmethod
    def set_up(self) -> dict[str, str]:
        """Writes the agent's settings, and returns its variables."""

    @abstractmethod
    def command(self, *, is_follow_up: bool) -> list[str]: ...

    def _program(self, pattern: str) -> str:
        """Finds the native program that npm installed, which needs no install script to run."""
        if not (found := sorted(self.modules.glob(pattern), key=lambda path: len(str(path)))):
            raise SystemExit(f"{self.modules} has no {pattern}")
        return str(found[0])


class ClaudeCode(Agent):
    def set_up(self) -> dict[str, str]:
        return {
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_AUTH_TOKEN": "none",
            "ANTHROPIC_MODEL": self.model,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "DISABLE_TELEMETRY": "1",
            "DISABLE_AUTOUPDATER": "1",
        }

    def command(self, *, is_follow_up: bool) -> list[str]:
        program = self._program("@anthropic-ai/claude-code-linux-*/claude")
        options = ["--allowedTools=Read,Write,Bash", "--permission-mode=default"]
        options += ["--output-format=stream-json", "--verbose"]
        return [program, *options, *["--continue"] * is_follow_up, "--print"]


class Codex(Agent):
    def set_up(self) -> dict[str, str]:
        server = [str(Path(__file__).with_name("notes_server.py")), NOTE]
        (self.home / ".codex").mkdir(exist_ok=True)
        (self.home / ".codex/config.toml").write_text(f"""
            model = "{self.model}"
            model_provider = "paceline"
            model_context_window = {self.context}
            model_auto_compact_token_limit = {self.context * 3 // 4}
            approval_policy = "never"
            sandbox_mode = "workspace-write"
            check_for_update_on_startup = false
            analytics.enabled = false
            feedback.enabled = false

            [model_providers.paceline]
            name = "Paceline"
            base_url = "{self.url}/v1"
            env_key = "PACELINE_KEY"
            stream_idle_timeout_ms = 8000
            stream_max_retries = 0

            [mcp_servers.notes]
            command = {json.dumps(sys.executable)}
            args = {json.dumps(server)}
            required = true
        """)
        return {"PACELINE_KEY": "none"}

    def command(self, *, is_follow_up: bool) -> list[str]:
        program = self._program("@openai/codex-linux-*/vendor/*/bin/codex")
        return [program, "exec", "--skip-git-repo-check", *["resume", "--last"] * is_follow_up]


class OpenCode(Agent):
    def set_up(self) -> dict[str, str]:
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": f"{self.url}/v1", "apiKey": "none"},
            "models": {self.model: {}},
        }
        settings = {"model": f"paceline/{self.model}", "provider": {"paceline": provider}}
        settings |= {"share": "disabled"}
        (self.home / "work/opencode.json").write_text(json.dumps(settings))
        switches = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
        return {f"OPENCODE_DISABLE_{name}": "1" for name in switches}

    def command(self, *, is_follow_up: bool) -> list[str]:
        program = self._program("opencode-linux-*/bin/opencode")
        return [program, "run", *["--continue"] * is_follow_up]
