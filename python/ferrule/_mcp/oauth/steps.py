"""The SDK's OAuth steps, from a declaration's settings to stored tokens. Importing this imports `mcp`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import httpx2
from mcp.client import oauth as sdk
from mcp.client.auth.extensions.client_credentials import SignedJWTParameters
from pydantic import ValidationError

from ferrule._config.egress import check_url
from ferrule._config.launch import Launch
from ferrule._config.options import HostOptions
from ferrule._core import dumps
from ferrule._mcp.failures import quoted
from ferrule._mcp.http import HttpClient
from ferrule._mcp.oauth.callback import Callback
from ferrule._mcp.oauth.guarded import sdk_client
from ferrule._mcp.oauth.store import Opener, Stored
from ferrule.errors import CallTimeoutError, ConnectError, FerruleError

#: The SDK's advice names its own settings, which a declaration does not have.
_OUR_WORDS = {
    "insecure_server_url": "tokens are sent only over HTTPS, or to this machine",
    "issuer_not_listed": "the server no longer names the issuer that its client belongs to; declare oauth.issuer",
    "pkce_not_advertised": "its authorisation server does not offer PKCE with S256",
    "resource_mismatch": "its OAuth metadata is about another resource; check the url",
}


class Steps:
    def __init__(self, server: str, launch: Launch, options: HostOptions) -> None:
        assert launch.url is not None
        self._server, self._url, self._oauth, self._options = server, launch.url, launch.oauth, options
        self._http = HttpClient.guarded(options)
        self._sdk = sdk.OAuthSteps()

    def missing_scopes(self, old: Stored | None, challenge: str | None) -> Sequence[str]:
        """What a step-up challenge asks for. Raises if asking again could not help."""
        parsed, tokens = self._challenge(challenge), _tokens(old)
        if parsed is None or not parsed.insufficient_scope:
            return ()
        if tokens and set(parsed.scopes) <= set(tokens.requested_scopes):
            wanted = quoted(" ".join(parsed.scopes) or "it names none")
            raise ConnectError(f"this account is not granted the scope that it needs ({wanted})", server=self._server)
        return parsed.scopes

    async def authorise(
        self, old: Stored | None, challenge: str | None, scopes: Sequence[str], opener: Opener
    ) -> Stored:
        """The authorisation code flow. A client that is not declared is registered anew, for this callback's port."""
        oauth = self._oauth
        # A registered client has one redirect URI. Otherwise each issuer gets its own, so none can pose as another.
        fixed = bool(oauth.client_id or oauth.client_metadata_url or oauth.redirect_uri)
        uri = oauth.redirect_uri or (
            "http://127.0.0.1/callback" if fixed else "http://127.0.0.1/{issuer_hash}/callback"
        )
        with self._translating():
            async with Callback.listening(uri) as callback:
                settings = {"redirect_uri": callback.uri, "allow_fixed_redirect_uri": fixed}
                context, discovery = await self._discover(old, challenge, scopes, **settings)
                selected = await self._sdk.select_scopes(context, discovery)
                client = await self._sdk.get_client(context, discovery, selected)
                pending = await self._sdk.start_authorization(context, discovery, client, selected)
                check_url(pending.url, self._options)
                answer = await callback.wait(pending.state, opener(pending.url))
            return _stored(await self._sdk.finish_authorization(context, pending, answer))

    async def grant(self, old: Stored | None, challenge: str | None, scopes: Sequence[str]) -> Stored:
        """Client credentials. No person approves scopes, so none is requested but those declared, or demanded."""
        with self._translating():
            context, discovery = await self._discover(old, challenge, scopes)
            earlier = context.tokens.requested_scopes if context.tokens else ()
            selected = self._oauth.scopes or tuple(dict.fromkeys((*earlier, *scopes)))
            if excluded := " ".join(scope for scope in scopes if scope not in selected):
                raise ConnectError(f"it needs the scope {quoted(excluded)}, which oauth.scopes leaves out")
            client, grant = context.settings.client, "client_credentials"
            return _stored(await self._sdk.request_tokens(context, discovery, client, selected, grant_type=grant))

    async def refresh(self, old: Stored) -> Stored | None:
        """Only ever at the endpoint that issued them. None means that a person has to sign in again."""
        with self._translating(), suppress(sdk.AuthorizationRequiredError):
            if tokens := _tokens(old):
                context = self._context(tokens, tokens.authorization_server.issuer)
                return _stored(await self._sdk.refresh(context, tokens))
        return None

    async def revoke(self, old: Stored) -> None:
        with self._translating("the login is forgotten, but revoking it failed"):
            if tokens := _tokens(old):
                await self._sdk.revoke(self._context(tokens, tokens.authorization_server.issuer), tokens)

    async def _discover(
        self, old: Stored | None, challenge: str | None, scopes: Sequence[str], **settings: Any
    ) -> tuple[sdk.StepContext, sdk.Discovery]:
        """A declared client belongs to the declared issuer, else to the first that gave it tokens."""
        tokens = _tokens(old)
        asked: dict[str, Any] = {"challenge": self._challenge(challenge), "additional_scopes": scopes}
        known = self._oauth.issuer or (tokens.authorization_server.issuer if tokens else None)
        discovery = await self._sdk.discover(replace(self._context(tokens, known, **settings), **asked))
        return replace(self._context(tokens, discovery.authorization_server.issuer, **settings), **asked), discovery

    def _context(self, tokens: sdk.Tokens | None, issuer: str | None, **settings: Any) -> sdk.StepContext:
        oauth, client = self._oauth, None
        if oauth.client_id and issuer:
            client = sdk.RegisteredClient(
                issuer=issuer,
                client_id=oauth.client_id,
                client_secret=oauth.client_secret,
                assertion_provider=self._assertion if oauth.private_key else None,
            )
        return sdk.StepContext(
            server_url=self._url,
            client_name="ferrule",
            client_metadata_url=oauth.client_metadata_url,
            http_client_factory=partial(sdk_client, self._http),
            tokens=tokens,
            settings=sdk.ServerSettings(client=client, issuer=oauth.issuer, scopes=oauth.scopes or None, **settings),
        )

    async def _assertion(self, audience: str) -> str:
        oauth = self._oauth
        assert oauth.client_id and oauth.private_key
        signing = SignedJWTParameters(
            issuer=oauth.client_id,
            subject=oauth.client_id,
            signing_key=oauth.private_key,
            signing_algorithm=oauth.signing_algorithm,
        )
        try:
            return await signing.create_assertion_provider()(audience)
        except Exception:
            fix = "it must be the key itself, as PEM, and suit oauth.signing_algorithm"
            raise sdk.OAuthError(f"oauth.private_key cannot sign with {oauth.signing_algorithm}; {fix}") from None

    def _challenge(self, header: str | None) -> sdk.Challenge | None:
        if header is None:
            return None
        response = httpx2.Response(401, headers=[(b"WWW-Authenticate", header.encode())])
        return sdk.Challenge.from_response(response, self._url)

    @contextmanager
    def _translating(self, outcome: str = "OAuth failed") -> Iterator[None]:
        try:
            yield
        except sdk.PreRegistrationRequiredError as error:
            why = f"{quoted(error.issuer)} registers no clients; register one there, and declare its oauth.client_id"
            raise ConnectError(f"{outcome}: {why}", server=self._server) from None
        except sdk.OAuthError as error:
            why = _OUR_WORDS.get(error.reason) or quoted(error)
            detail = f" ({quoted(error.description)})" if error.description else ""
            raise ConnectError(f"{outcome}: {why}{detail}", server=self._server) from None
        except FerruleError as error:
            # It was not the call that timed out.
            kind = ConnectError if isinstance(error, CallTimeoutError) else type(error)
            raise kind(f"{outcome}: {error.message}", server=self._server) from None
        except ValueError as error:
            raise ConnectError(f"{outcome}: {quoted(error)}", server=self._server) from None


def _tokens(stored: Stored | None) -> sdk.Tokens | None:
    try:
        return sdk.Tokens.model_validate_json(dumps(stored))
    except ValidationError:
        return None


def _stored(tokens: sdk.Tokens) -> Stored:
    return tokens.model_dump(mode="json")
