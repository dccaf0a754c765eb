# With no `capabilities` key the agent is not governed: its TOML connections need no grants.
agent:
  id: calc
  summary: Does arithmetic with a small MCP server.

model:
  # What `--provider fake` replays in place of a model.
  fake_script: fake-script.json
