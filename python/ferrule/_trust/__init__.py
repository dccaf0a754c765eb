"""Stored approvals to connect: their records, pinned tools, and digests of the code that they cover."""
