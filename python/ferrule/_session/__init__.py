"""The host and its sessions, and the catalog that keeps a session in step with its files."""
