"""The kinds of tool: MCP, Python, WASM and subagent."""
