"""A session's tools in other frameworks, and in loops written on a model's own SDK. One module each."""
