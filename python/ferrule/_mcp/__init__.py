"""MCP itself, the same on every transport: eras, discovery, requests and results."""
