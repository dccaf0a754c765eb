"""The model APIs: each turns a request into one wire format, and a reply back into a message."""
