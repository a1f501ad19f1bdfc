"""Listens for the requests of users' programs, and gives each episode an address of its own."""

import asyncio
import ipaddress
import logging
import secrets
import socket
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from aiohttp import web
from pydantic import ValidationError

from galley.errors import InputError
from galley.rollout.endpoint.routes import Routes
from galley.rollout.episode_sampler import EpisodeSampler, LimitReached

logger = logging.getLogger(__name__)

MAX_BODY_BYTES = 2**25
HANDLERS = {
    "POST v1/chat/completions": Routes.chat_completions,
    "GET v1/models": Routes.models,
    "POST inference/v1/generate": Routes.generate,
}
NO_EPISODE = "No episode has this address. An address stops working when its episode ends."


class Endpoint:
    """Serves the programs of a run over HTTP, on the sampler's event loop."""

    def __init__(self, host: str, model_name: str) -> None:
        self._host, self._model_name, self._origin = host, model_name, ""
        self._runner: web.AppRunner | None = None
        self._episodes: dict[str, tuple[Routes, set[asyncio.Task[web.Response]]]] = {}
        """Each secret has its episode's handlers and open requests."""
        self._ignored: set[str] = set()

    async def start(self) -> None:
        listener = _listen(self._host)
        address, port = listener.getsockname()[:2]
        name = socket.gethostname() if ipaddress.ip_address(address).is_unspecified else self._host
        self._origin = f"http://[{name}]:{port}" if ":" in name else f"http://{name}:{port}"
        application = web.Application(client_max_size=MAX_BODY_BYTES)
        application.router.add_route("*", "/{path:.*}", self._handle)
        # aiohttp's logs quote addresses, and so their secrets.
        silent = logging.Logger("aiohttp", logging.CRITICAL + 1)
        self._runner = web.AppRunner(
            application,
            access_log=None,
            logger=silent,
            handler_cancellation=True,
            shutdown_timeout=1,
        )
        await self._runner.setup()
        # All of a step's episodes may connect at the same moment.
        await web.SockSite(self._runner, listener, backlog=socket.SOMAXCONN).start()

    async def close(self) -> None:
        if runner := self._runner:
            self._runner = None
            await runner.cleanup()

    @contextmanager
    def serve(
        self, sampler: EpisodeSampler, template_arguments: Mapping[str, Any]
    ) -> Iterator[str]:
        """Yields an episode's base URL, which works until the block ends."""
        secret = secrets.token_hex(16)
        routes = Routes(sampler, template_arguments, self._model_name, self._warn_ignored)
        self._episodes[secret] = routes, set()
        try:
            yield f"{self._origin}/{secret}/v1"
        finally:
            _, open_requests = self._episodes.pop(secret)
            for task in open_requests:
                task.cancel()

    async def _handle(self, request: web.Request) -> web.Response:
        secret, _, path = request.match_info["path"].partition("/")
        if secret not in self._episodes:
            return _error(404, NO_EPISODE)
        routes, open_requests = self._episodes[secret]
        task = asyncio.create_task(_answer(routes, f"{request.method} {path}", request))
        open_requests.add(task)
        try:
            return await task
        except asyncio.CancelledError:
            if secret in self._episodes:  # the client hung up
                raise
            return _error(404, NO_EPISODE)
        finally:
            open_requests.discard(task)

    def _warn_ignored(self, names: Iterable[str], reason: str) -> None:
        for name in sorted({*names} - self._ignored):
            self._ignored.add(name)
            logger.warning(
                f"agent.function's requests set {name!r:.80}, which Galley ignores: {reason}."
            )


async def _answer(routes: Routes, route: str, request: web.Request) -> web.Response:
    """Runs a route's handler, and turns whatever it raises into OpenAI's form of an error."""
    if route not in HANDLERS:
        return _error(404, f"Galley does not serve {route:.80}, only {', '.join(HANDLERS)}.")
    try:
        return await HANDLERS[route](routes, await request.read())
    except web.HTTPRequestEntityTooLarge:
        return _error(413, f"The request is larger than {MAX_BODY_BYTES // 2**20} MiB.")
    except web.RequestPayloadError:
        return _error(400, "The request's body cannot be decoded.")
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        return _error(400, f"{field or 'The request'}: {problem['msg']}.", param=field or None)
    except LimitReached as error:
        return _error(400, str(error), code="context_length_exceeded")
    except InputError as error:
        return _error(400, str(error))
    except Exception as error:  # the episode's sampler keeps its own failure, and ends the run
        return _error(500, f"Galley failed, so do not retry. {type(error).__name__}: {error}")


def _error(
    status: int, message: str, *, param: str | None = None, code: str | None = None
) -> web.Response:
    kind = "server_error" if status == 500 else "invalid_request_error"
    error = {"message": message, "type": kind, "param": param, "code": code}
    return web.json_response({"error": error}, status=status, headers={"x-should-retry": "false"})


def _listen(host: str) -> socket.socket:
    """Opens one socket, because each address of a name would get a different free port."""
    try:
        family, *_, address = min(socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM))
        return socket.create_server(address, family=family, dualstack_ipv6=host == "::")
    except (OSError, ValueError) as error:
        raise InputError(
            f"agent.host: Galley cannot listen on {host!r}: {error}. Give an address of this "
            "machine, such as 127.0.0.1."
        ) from None
