"""Has the real Claude Code, Codex CLI and OpenCode work through tasks against a real gateway.

npm install --prefix FOLDER @anthropic-ai/claude-code @openai/codex opencode-ai
python -m benchmarks.agents FOLDER [CASE ...]

The model is scripted. Everything runs in a network namespace that has only loopback, and each
agent gets an empty home folder, an environment of its own and a made-up key. It needs Linux.
"""
