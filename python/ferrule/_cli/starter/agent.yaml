agent:
  summary: Greets people.

# The fake provider replays a script, so this runs with no API key.
# For a real model, set the provider to openai or anthropic and add a model_name.
model:
  provider: fake
  fake_script: fake-script.json

# A server needs one grant to start and another for its tools to be called. `ferrule add` writes both.
capabilities:
  defaults:
    mcp.connect:hello: true
    mcp.call:hello: true
