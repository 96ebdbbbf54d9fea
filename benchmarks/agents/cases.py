"""The tasks, and the replies that the scripted model gives in each."""

from dataclasses import dataclass, field, replace
from typing import Any

from benchmarks.agents.clients import NOTE, Agent, ClaudeCode, Codex, OpenCode

WORK = "@WORK@"  # stands for the agent's work folder
SOURCE = "The bird of the day is heron-41.\n"  # the text of source.txt
COPY = "heron-41\n"  # what each task writes to copy.txt
_TASK, _FOLLOW_UP = "Do chore-17 in this folder.", "Now do chore-18."
_DONE, _DONE_AGAIN = "The first chore is done.", "The second chore is done."
_SUMMARY = "Chore nineteen is half done."


@dataclass(frozen=True)
class Step:
    """A reply. Its cue is, where possible, a result that only the previous call can have given."""

    cue: str
    tool: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    text: str = ""
    stall: float = 0.0  # seconds of silence before it


@dataclass(frozen=True)
class Case:
    agent: type[Agent]
    steps: list[Step]
    format: str = "Qwen3.5"
    model: str = "local"
    context: int = 65536
    messages: tuple[str, ...] = (_TASK, _FOLLOW_UP)
    overflows: bool = False


ASIDE = Step("", text=_SUMMARY)

_COUNT = "echo size-$(wc -c < copy.txt)"
_ENDING = [Step("size-9", text=_DONE), Step(_FOLLOW_UP, text=_DONE_AGAIN)]
_PATCH = "*** Begin Patch\n*** Add File: copy.txt\n+heron-41\n*** End Patch"

_CLAUDE = [
    Step(_TASK, "Read", {"file_path": f"{WORK}/source.txt"}),
    Step(SOURCE.strip(), "Write", {"file_path": f"{WORK}/copy.txt", "content": COPY}),
    Step("copy.txt", "Bash", {"command": _COUNT}),
    Step("size-9", text=_DONE),
    # A deferred tool is looked up, and then called.
    Step(_FOLLOW_UP, "ToolSearch", {"query": "select:CronList", "max_results": 1}),
    Step("`CronList` is now available", "CronList"),
    Step("<function=CronList>", text=_DONE_AGAIN),
]
_CODEX = [
    # The silence is longer than the idle timer that Codex is given.
    Step(_TASK, "exec_command", {"cmd": "cat source.txt"}, stall=12),
    Step(SOURCE.strip(), "mcp__notes__find_note", {"title": "gate"}),
    Step(NOTE, "exec_command", {"cmd": f"echo heron-41 > copy.txt; {_COUNT}"}),
    *_ENDING,
]
# Under the name of one of OpenAI's models, Codex offers its patch tool, and defers MCP tools.
_CODEX_PATCH = [
    Step(_TASK, "tool_search", {"query": "find a note"}),
    Step("`mcp__notes__find_note` is now available", "mcp__notes__find_note", {"title": "gate"}),
    Step(NOTE, "apply_patch", {"input": _PATCH}),
    Step("A copy.txt", "exec_command", {"cmd": _COUNT}),
    *_ENDING,
]
_OPENCODE = [
    Step(_TASK, "read", {"filePath": f"{WORK}/source.txt"}),
    Step(SOURCE.strip(), "write", {"content": COPY, "filePath": f"{WORK}/copy.txt"}),
    Step("copy.txt", "bash", {"command": _COUNT}),
    *_ENDING,
]


def _overflow(agent: type[Agent], tool: str, key: str, context: int, *summarize: Step) -> Case:
    """A task that prints until the context is full, and can end only from a summary."""
    flood = {key: "seq 1000 1500; echo flood-$((6 * 7))"}
    steps = [
        Step(_TASK, tool, flood),
        *summarize,
        Step(_SUMMARY, tool, {key: f"echo heron-41 > copy.txt; {_COUNT}"}),
        Step("size-9", text=_DONE),
    ]
    return Case(agent, steps, context=context, messages=(_TASK,), overflows=True)


# Claude Code sends its tools along when it asks for a summary.
_SUMMARIZE = Step("<summary>", text=f"<summary>{_SUMMARY}</summary>")

CASES = {
    "claude": Case(ClaudeCode, _CLAUDE),
    "claude-overflow": _overflow(ClaudeCode, "Bash", "command", 24576, _SUMMARIZE),
    "codex": (_codex := Case(Codex, _CODEX)),
    "codex-gpt-oss": replace(_codex, format="gpt-oss"),
    "codex-patch": (_patch := Case(Codex, _CODEX_PATCH, model="gpt-5.5")),
    "codex-patch-gpt-oss": replace(_patch, format="gpt-oss"),
    "codex-overflow": _overflow(Codex, "exec_command", "cmd", 16384),
    "opencode": Case(OpenCode, _OPENCODE),
    "opencode-overflow": _overflow(OpenCode, "bash", "command", 16384),
}
