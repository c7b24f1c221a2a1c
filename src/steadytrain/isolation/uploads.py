"""Switch trackers off, and let uploads seem to succeed without sending anything. Downloads still work."""

from __future__ import annotations

import functools
import io
import os
from types import ModuleType
from typing import Any

from steadytrain.isolation.notes import note
from steadytrain.isolation.patching import ImportHooks, intercept

TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_START_ONLINE": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
# Scripts reach into these two by name. One writes only files, and the other is disabled.
HARMLESS_TRACKERS = ("tensorboard", "wandb")
HUB_UPLOADS = ("create_commit", "upload_file", "upload_folder", "upload_large_folder", "create_branch", "create_tag")
READING_METHODS = ("GET", "HEAD", "OPTIONS")
HUB_QUERY = "/paths-info/"  # it only reads, but by POST


def stop_uploads(imports: ImportHooks, scratch: str) -> None:
    os.environ.update(TRACKERS_OFF, MLFLOW_TRACKING_URI=f"sqlite:///{scratch}/mlflow.db")
    imports.intercept("wandb:init", lambda init, *args, **kwargs: init(*args, **dict(kwargs, mode="disabled")))
    imports.intercept("wandb:login", lambda *args, **kwargs: True)
    imports.intercept("accelerate.accelerator:filter_trackers", _harmless_trackers)
    imports.after("huggingface_hub.hf_api", _stop_hub_uploads)
    imports.intercept("http.client:HTTPConnection.putrequest", _start_request)
    imports.intercept("aiohttp.client:ClientSession._request", _refuse_upload)
    for library in ("httpx", "httpx2"):
        imports.after(library, _stop_httpx_uploads)


def _harmless_trackers(original: Any, *args: Any, **kwargs: Any) -> list[Any]:
    return [tracker for tracker in original(*args, **kwargs) if str(tracker) in HARMLESS_TRACKERS]


def _stop_hub_uploads(hub: Any) -> None:
    def create_repo(api: Any, repo_id: str, **settings: Any) -> Any:
        return hub.RepoUrl(f"{api.endpoint}/{repo_id if '/' in repo_id else f'user/{repo_id}'}", endpoint=api.endpoint)

    def commit(api: Any, *args: Any, **kwargs: Any) -> Any:
        note("An upload to the Hub is held back.")
        url = f"{hub.api.endpoint}/user/model/commit/0"
        return hub.CommitInfo(commit_url=url, commit_message="", commit_description="", oid="0")

    for name, method in {"create_repo": create_repo, **dict.fromkeys(HUB_UPLOADS, commit)}.items():
        setattr(hub.HfApi, name, method)
        setattr(hub, name, functools.partial(method, hub.api))


def _holds_back(method: str, url: object) -> bool:
    if is_upload := method.upper() not in READING_METHODS and HUB_QUERY not in str(url):
        note(f"The script's {method.upper()} requests are held back.")
    return is_upload


def _stop_httpx_uploads(httpx: ModuleType) -> None:
    def handle(send: Any, transport: Any, request: Any) -> Any:
        return httpx.Response(200, json={}) if _holds_back(request.method, request.url) else send(transport, request)

    async def handle_async(send: Any, transport: Any, request: Any) -> Any:
        is_upload = _holds_back(request.method, request.url)
        return httpx.Response(200, json={}) if is_upload else await send(transport, request)

    intercept(httpx.HTTPTransport, "handle_request", handle)
    intercept(httpx.AsyncHTTPTransport, "handle_async_request", handle_async)


def _refuse_upload(request: Any, session: Any, method: str, str_or_url: Any, *args: Any, **kwargs: Any) -> Any:
    """aiohttp's responses cannot be made without a connection."""
    if _holds_back(method, str_or_url):
        raise ConnectionRefusedError("A check sends no uploads.")
    return request(session, method, str_or_url, *args, **kwargs)


def _start_request(start: Any, connection: Any, method: str, url: str, *args: Any, **kwargs: Any) -> None:
    """urllib, requests and boto3 all come through here."""
    if _holds_back(method, url):
        if connection.sock:
            connection.sock.close()
        connection.sock = DeadEnd()
    start(connection, method, url, *args, **kwargs)


class DeadEnd:
    """A socket that drops what it is sent, and answers that all is well."""

    def makefile(self, *args: Any, **kwargs: Any) -> io.BytesIO:
        return io.BytesIO(b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 2\r\n\r\n{}")

    def sendall(self, *args: Any) -> None:
        pass

    settimeout = close = sendall
