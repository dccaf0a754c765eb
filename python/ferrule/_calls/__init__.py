"""One call, and the one way that it goes: registry, pipeline, tool."""
