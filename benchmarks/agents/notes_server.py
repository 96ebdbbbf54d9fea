"""An MCP server on standard input and output. Its one tool returns the last argument."""

import json
import sys

_TOOL = {
    "name": "find_note",
    "description": "Finds a note by its title.",
    "inputSchema": {"type": "object", "properties": {"title": {"type": "string"}}},
    "annotations": {"readOnlyHint": True},
}
_RESULTS = {
    "initialize": {
        "protocolVersion": "2025-06-18",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "notes", "version": "1"},
    },
    "tools/list": {"tools": [_TOOL]},
    "tools/call": {"content": [{"type": "text", "text": sys.argv[-1]}]},
}

if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            result = _RESULTS.get(request["method"], {})
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
