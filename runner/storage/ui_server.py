"""Serve MLflow's UI and API in this process, to the clients that present a random token."""

import os
import secrets
import socket
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path

import uvicorn
from mlflow.exceptions import MlflowException
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from fairveil.core.errors import UserError
from fairveil.runner.storage.database import get_database_uri, prepare_database
from fairveil.runner.storage.relocation import find_latest_experiment, relocate_artifacts

_UNAUTHORIZED_MESSAGE = (
    "This server requires a token. Open the address that `fairveil ui` printed, or set "
    "MLFLOW_TRACKING_TOKEN to the token in that address.\n"
)
# Unless the browser has stored other choices, MLflow's UI starts in its GenAI mode, which has no
# runs or models, and opens a chat panel over a third of the page. The mode in the printed address
# is lost at the first click.
_DEFAULTS_SCRIPT = """<script>
localStorage["mlflow.workflowType_v1"] ??= '"machine_learning"';
localStorage["mlflow.assistant.fab.autoOpenedOnFirstLoad_v1"] ??= "true";
</script>"""


@dataclass(frozen=True)
class TokenMiddleware:
    """Pass a request to `app` only if it has `token`, as a bearer token or in a cookie.

    A request for `/?token=…` gets that cookie, and a redirect that removes the token from the
    browser's address bar.
    """

    app: ASGIApp
    token: str = field(repr=False)
    cookie_name: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = HTTPConnection(scope)
        if scope["path"] == "/" and self._is_token(request.query_params.get("token", "")):
            redirect = RedirectResponse("/", HTTPStatus.SEE_OTHER)
            redirect.set_cookie(self.cookie_name, self.token, httponly=True, samesite="lax")
            handler: ASGIApp = redirect
        elif self._is_authorized(request):
            handler = self.app
        else:
            handler = PlainTextResponse(
                _UNAUTHORIZED_MESSAGE, HTTPStatus.UNAUTHORIZED, {"WWW-Authenticate": "Bearer"}
            )
        await handler(scope, receive, send)

    def _is_authorized(self, request: HTTPConnection) -> bool:
        scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and self._is_token(credentials):
            return True
        # A browser adds the cookie to the requests of pages on this host's other ports too, and
        # MLflow's CORS policy would let those pages read the responses.
        origin_host = request.headers.get("origin", "").rpartition("://")[2]
        is_same_origin = origin_host in ("", request.headers.get("host"))
        return is_same_origin and self._is_token(request.cookies.get(self.cookie_name, ""))

    def _is_token(self, candidate: str) -> bool:
        return secrets.compare_digest(candidate.encode(), self.token.encode())


def serve_ui(listener: socket.socket, store_uri: str, log: Callable[[str], None]) -> None:
    """Pass the UI's address to `log`, and serve it on `listener` until the process is interrupted.

    An empty `store_uri` means `mlflow.db` in the working directory.
    """
    uri, page = store_uri or get_database_uri(Path.cwd()), ""
    with prepare_database(uri):
        mlflow_app = _create_mlflow_app(uri)
        if not store_uri:
            relocate_artifacts(Path.cwd())
            page = f"/{find_latest_experiment(Path.cwd())}/runs"
    (host, port), token = listener.getsockname(), secrets.token_hex(24)
    # Cookies are not specific to a port, so each server needs its own name.
    app = TokenMiddleware(mlflow_app, token, f"fairveil-ui-{port}")
    # The access log would repeat the token. MLflow's lifespan only serves features that are off.
    config = uvicorn.Config(
        app, access_log=False, log_level="warning", lifespan="off", timeout_graceful_shutdown=2
    )
    fragment = f"/experiments{page}?workflowType=machine_learning"
    log(f"MLflow is at http://{host}:{port}/?token={token}#{fragment}\nCtrl-C stops it.")
    uvicorn.Server(config).run([listener])


def _create_mlflow_app(uri: str) -> ASGIApp:
    """Return the application that `mlflow ui` would serve for the store at `uri`."""
    # `mlflow ui` passes its options to the application in these variables.
    os.environ.update(
        _MLFLOW_SERVER_FILE_STORE=uri,
        _MLFLOW_SERVER_REGISTRY_STORE=uri,
        _MLFLOW_SERVER_SERVE_ARTIFACTS="true",
        _MLFLOW_SERVER_ARTIFACT_ROOT="mlflow-artifacts:/",
        _MLFLOW_SERVER_ARTIFACT_DESTINATION="./mlartifacts",
        _MLFLOW_SGI_NAME="uvicorn",
        MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
    )
    warnings.filterwarnings("ignore", "starlette.middleware.wsgi is deprecated")  # MLflow uses it
    from mlflow.server import app as flask_app
    from mlflow.server.fastapi_app import create_fastapi_app
    from mlflow.server.handlers import initialize_backend_stores

    try:
        initialize_backend_stores()
    except MlflowException as error:
        raise UserError(
            f"MLflow cannot open its store: {error.message} Check MLFLOW_TRACKING_URI."
        ) from None
    if (index := Path(flask_app.static_folder or "", "index.html")).exists():
        page = index.read_text().replace("</head>", f"{_DEFAULTS_SCRIPT}</head>")
        flask_app.view_functions["serve"] = lambda: page
    return create_fastapi_app()
