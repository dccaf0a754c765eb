"""Files in, frozen declarations out. Nothing here starts a process, opens a socket or reads a variable."""

from ferrule.declarations.source import Source
from ferrule.declarations.spec import (
    ApprovalBlock,
    Declarations,
    Manifest,
    ModelSpec,
    OAuthSpec,
    Policy,
    Risk,
    ServerSpec,
    ToolFilter,
    Transport,
)

__all__ = [
    "ApprovalBlock",
    "Declarations",
    "Manifest",
    "ModelSpec",
    "OAuthSpec",
    "Policy",
    "Risk",
    "ServerSpec",
    "Source",
    "ToolFilter",
    "Transport",
]
