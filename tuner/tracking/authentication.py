"""ASGI middleware that admits only requests with the server's token."""

import secrets
from http import HTTPStatus

from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

PUBLIC_PATH = "/health"
REFUSAL_MESSAGE = (
    "This server requires its token. Open the URL that 'ood-tuner ui' printed. "
    "In a client, set MLFLOW_TRACKING_TOKEN.\n"
)


class TokenMiddleware:
    """A client sends the token as a bearer token. A browser trades `/?token=…` for a cookie."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        handler = self._app
        if scope["type"] != "lifespan":
            handler = self._select_handler(HTTPConnection(scope))
        await handler(scope, receive, send)

    def _select_handler(self, request: HTTPConnection) -> ASGIApp:
        if self._is_token(request.query_params.get("token", "")):
            return self._create_login_response(request)
        if request.scope["path"] == PUBLIC_PATH or self._is_authenticated(request):
            return self._app
        return PlainTextResponse(REFUSAL_MESSAGE, HTTPStatus.UNAUTHORIZED)

    def _is_authenticated(self, request: HTTPConnection) -> bool:
        if self._is_token(request.headers.get("authorization", "").removeprefix("Bearer ")):
            return True
        # A page on another port of this host is the same site, so its requests have the cookie.
        origin = request.headers.get("origin")
        if origin and origin.partition("://")[2] != request.headers.get("host"):
            return False
        return self._is_token(request.cookies.get(_get_cookie_name(request), ""))

    def _is_token(self, candidate: str) -> bool:
        return secrets.compare_digest(candidate.encode(), self._token.encode())

    def _create_login_response(self, request: HTTPConnection) -> Response:
        # The redirect takes the token out of the address bar. The browser keeps the fragment.
        response = RedirectResponse("./", HTTPStatus.SEE_OTHER)
        response.set_cookie(_get_cookie_name(request), self._token, httponly=True, samesite="lax")
        return response


def _get_cookie_name(request: HTTPConnection) -> str:
    """Cookies ignore ports, so two servers on one host need different names."""
    port = request.headers.get("host", "").rpartition(":")[2]
    return f"ood_tuner_token_{port}"
