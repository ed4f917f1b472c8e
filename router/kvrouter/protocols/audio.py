"""Transcriptions and translations, which come as forms, and the realtime WebSocket."""

from typing import Self
from urllib.parse import parse_qsl

from kvrouter.http.headers import RequestHead
from kvrouter.http.multipart import Form, FormError
from kvrouter.protocols.body import Body, as_flag
from kvrouter.protocols.choices import ChoicesReader
from kvrouter.protocols.errors import BodyError
from kvrouter.protocols.replies import StreamReader
from kvrouter.protocols.request import ApiRequest
from kvrouter.protocols.sanitize import without_transfer_params

REALTIME = "/v1/realtime"


class AudioRequest(ApiRequest):
    generates = True
    slow_to_read = True

    def __init__(self, form: Form) -> None:
        super().__init__(Body(b"{}"))
        self._form = form
        self._model = form.get(b"model")
        self.streamed = as_flag(form.get(b"stream")) is True
        for extra in filter(None, form.values(b"vllm_xargs")):
            given = Body(extra)
            clean = without_transfer_params(given)
            if clean is not given:
                form.set(b"vllm_xargs", clean.data)
        self._usage_is_ours = self.streamed and not as_flag(form.get(b"stream_include_usage"))
        if self._usage_is_ours:
            form.set(b"stream_include_usage", b"true")
            form.set(b"stream_continuous_usage_stats", b"false")

    @classmethod
    def read(cls, head: RequestHead, data: bytes) -> Self:
        try:
            return cls(Form(head.named.get(b"content-type", b""), data))
        except FormError as error:
            raise BodyError(str(error)) from None

    @property
    def model(self) -> str:
        return self._model

    @property
    def size(self) -> int:
        return self._form.size

    def rename_model(self, name: str) -> None:
        self._form.set(b"model", name.encode())
        self._model = name

    def answer_body(self, request_id: str, transfer_params: object = None) -> bytes:
        return self._form.encode()

    def stream_reader(self, cached_tokens: int | None = None) -> StreamReader:
        return ChoicesReader(usage_is_ours=self._usage_is_ours)


class RealtimeRequest(ApiRequest):
    """Its frames pass unread."""

    has_slo = False
    streamed = True

    def __init__(self, model: str) -> None:
        super().__init__(Body(b"{}"))
        self._model = model

    @classmethod
    def read(cls, head: RequestHead, data: bytes) -> Self:
        return cls(dict(parse_qsl(head.query.decode(errors="replace"))).get("model", ""))

    @property
    def model(self) -> str:
        return self._model
