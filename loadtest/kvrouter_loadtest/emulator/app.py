"""An emulated worker's HTTP routes."""

import time
from array import array

import msgspec
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from kvrouter_loadtest.emulator.metrics import CONTENT_TYPE
from kvrouter_loadtest.emulator.protocol import CHAT_PATH, COMPLETIONS_PATH, MODEL_NAME, ApiError, parse
from kvrouter_loadtest.emulator.reply import Reply
from kvrouter_loadtest.emulator.worker import Worker

VLLM_VERSION = "0.35.0+emulated"


def build_app(worker: Worker, tokenizer_folder: str) -> Starlette:
    max_model_len = worker.engine.config.max_model_len
    model = {
        "id": MODEL_NAME,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "vllm",
        "root": tokenizer_folder,
        "parent": None,
        "max_model_len": max_model_len,
    }

    async def generate(request: Request) -> Response:
        generation = worker.start(await request.body(), chat=request.scope["path"] == CHAT_PATH)
        return Reply(worker, generation, request.headers.get("x-request-id"))

    async def tokenize(request: Request) -> Response:
        data = await request.body()
        params = parse(data)
        tokens = array("I", worker.renderer.tokenize(params, data, params.messages is not None)[0]).tolist()
        reply = {"count": len(tokens), "max_model_len": max_model_len, "tokens": tokens}
        return Response(msgspec.json.encode(reply), media_type="application/json")

    async def render(request: Request) -> Response:
        chat = request.scope["path"].startswith(CHAT_PATH)
        return Response(worker.renderer.render(await request.body(), chat), media_type="application/json")

    async def metrics(request: Request) -> Response:
        return Response(worker.metrics.render(), media_type=CONTENT_TYPE)

    async def refuse(request: Request, error: Exception) -> Response:
        return JSONResponse(error.body, error.status) if isinstance(error, ApiError) else Response(None, 400)

    routes = [
        Route(CHAT_PATH, generate, methods=["POST"]),
        Route(COMPLETIONS_PATH, generate, methods=["POST"]),
        Route(f"{CHAT_PATH}/render", render, methods=["POST"]),
        Route(f"{COMPLETIONS_PATH}/render", render, methods=["POST"]),
        Route("/tokenize", tokenize, methods=["POST"]),
        Route("/metrics", metrics),
        _fixed("/health", Response()),
        _fixed("/version", JSONResponse({"version": VLLM_VERSION})),
        _fixed("/v1/models", JSONResponse({"object": "list", "data": [model]})),
        _fixed(
            "/kv_event_sources", JSONResponse({"0": worker.publisher.describe()} if worker.publisher else {})
        ),
    ]
    return Starlette(routes=routes, exception_handlers={ApiError: refuse, ClientDisconnect: refuse})


def _fixed(path: str, response: Response) -> Route:
    return Route(path, response, methods=["GET"])
