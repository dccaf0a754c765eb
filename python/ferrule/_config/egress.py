"""The network guard, as far as a URL alone can be judged. The core judges each DNS answer as it connects."""

from __future__ import annotations

from ferrule._config.options import HostOptions
from ferrule._core import Egress
from ferrule.errors import EgressError, UsageError


def guard(options: HostOptions) -> Egress:
    """The operator's network options, in the form that the core's clients take."""
    try:
        return Egress(
            options.allow_private,
            list(options.resolve.items()),
            options.proxy,
            options.ca_bundle,
            options.limits.max_message_bytes,
        )
    except ValueError as error:
        raise UsageError(str(error)) from None


def check_url(url: str, options: HostOptions, server: str | None = None) -> None:
    """Raise EgressError if the URL is malformed or its host is refused. It asks no DNS and opens no socket."""
    if refusal := guard(options).refusal(url):
        raise EgressError(refusal, server=server)
