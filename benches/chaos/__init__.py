"""The parts of the soak: servers that misbehave, callers that check every call, and a count of what is left."""
