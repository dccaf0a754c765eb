"""Files in, frozen declarations out. Nothing here starts a process, opens a socket or reads a variable."""

from ferrule._config.source import Source
from ferrule._config.spec import (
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
