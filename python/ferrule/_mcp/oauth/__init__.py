"""OAuth for remote servers. The `mcp` SDK speaks it, over the guarded client; ferrule keeps the tokens."""

from ferrule._mcp.oauth.authoriser import Authoriser

__all__ = ["Authoriser"]
