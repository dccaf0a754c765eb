"""A session's servers and tools over time: admission, discovery, refresh and close."""
