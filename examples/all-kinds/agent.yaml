agent:
  id: all-kinds
  summary: Uses an MCP server, a WASM component, a subagent and a Python function in one run.

model:
  fake_script: fake-script.json

# The Python function, in main.py, is the operator's own and needs no grant.
capabilities:
  defaults:
    mcp.connect:calc: true
    mcp.call:calc: true
    tool.call:count-words: true
    tool.call:reading-minutes: true
    agents.spawn:poet: true
