"""Writes text so that nothing in it is taken for a reference. `variables.py` reads it back."""

from __future__ import annotations


def literal(text: str) -> str:
    """`text` as a value of a declaration that reaches the server unchanged, whatever it holds.

    Use it for anything that you did not write: a user's token `${DATABASE_URL}` would otherwise be replaced by your
    variable. The result may be joined to other text, as in `"Bearer " + literal(token)`.
    """
    body = text.rstrip("$")
    # A final `$` would combine with a `{` or a `${` that is joined on.
    escaped = body.replace("${", "$${") + "${$}" * (len(text) - len(body))
    return "${~}" + escaped[1:] if escaped.startswith("~") else escaped
