"""Optional dependencies."""

from importlib.util import find_spec

from ferrule.errors import MissingExtraError


def require(module: str, extra: str) -> None:
    """Raise, naming the install command, unless the top-level `module` is installed."""
    if find_spec(module) is None:
        raise MissingExtraError(f"this needs the '{module}' package: pip install 'ferrule[{extra}]'")
