"""Resuming a response, in the item in which it broke."""

from kvrouter.protocols.prompts import Json
from kvrouter.protocols.request import ApiRequest
from kvrouter.protocols.responses import ResponsesRequest
from kvrouter.protocols.resuming.broken import BrokenAnswer, Continuation, Rest, Splice, limit_hit
from kvrouter.protocols.resuming.seam import NotResumable

_TEXT_DELTA = "response.output_text.delta"
_REASONING_DELTA = "response.reasoning_text.delta"
_ITEM_ADDED = "response.output_item.added"
_ITEM_DONE = "response.output_item.done"
_OPENINGS = ("response.created", "response.in_progress")
_TEXT_ITEMS = ("message", "reasoning")
_HEAD_FIELDS = ("id", "created_at", "max_output_tokens", "store")


class _Responses(Continuation, ResponsesRequest):
    pass


class BrokenResponse(BrokenAnswer):
    own_fields = ("input", "instructions", "max_output_tokens", "reasoning", "client_metadata", "truncation")
    own_checks = {  # noqa: RUF012
        "text": lambda text: (text.get("format") or {}).get("type", "text") == "text",
        "include": lambda names: "message.output_text.logprobs" not in names,
    }

    def __init__(self, request: ApiRequest, transcript: bytes) -> None:
        self.head: Json = {}
        self.done_items: list[Json] = []
        self.item: Json = {}  # the open one
        self.last_event: Json = {}
        super().__init__(request, transcript)
        if self.last_event.get("type") not in (_TEXT_DELTA, _REASONING_DELTA):
            raise NotResumable("it broke between two items")

    def _read(self, payload: Json) -> None:
        kind = payload["type"]
        if kind in _OPENINGS:
            self.head = {
                name: payload["response"][name] for name in _HEAD_FIELDS if name in payload["response"]
            }
        elif kind == _ITEM_ADDED:
            self.item = payload["item"]
            if self.item["type"] not in _TEXT_ITEMS:
                raise NotResumable("it has begun a tool call")
        elif kind == _ITEM_DONE:
            self.done_items.append(payload["item"])
        elif kind == _TEXT_DELTA:
            self.content.append(payload["delta"])
        elif kind == _REASONING_DELTA:
            self._add_reasoning(payload["delta"])
        self.last_event = payload

    def continuation(self, rest: Rest) -> ApiRequest:
        # Stored, it would be half an answer under an id that the client never saw.
        data = self.request.body.edited({"max_output_tokens": rest.tokens_left, "store": False})
        return _Responses(data, _Splice(self, rest), rest.token_ids)


class _Splice(Splice):
    def __init__(self, answer: BrokenResponse, rest: Rest) -> None:
        self._answer = answer
        self._rest = rest
        self._seam = answer.seam(rest)
        self._items = list(answer.done_items)
        self._index = len(self._items)  # of the open item
        self._open_text: list[str] | None = [answer.shown]  # None once that item is done
        self._first_index: int | None = None  # that the client sees for the continuation's first item
        self._sequence_number = answer.last_event.get("sequence_number", 0)

    def edit(self, payload: Json) -> list[Json]:
        events = self._edit(payload)
        for event in events:
            self._sequence_number += 1
            event["sequence_number"] = self._sequence_number
            if event["type"] == _ITEM_DONE:
                self._items.append(event["item"])
            elif "response" in event:
                self._count_from_start(event["response"])
        return events

    def _edit(self, payload: Json) -> list[Json]:
        if payload["type"] in _OPENINGS:
            return []
        before = []
        if self._first_index is None:
            item_type = payload.get("item", {}).get("type")
            self._first_index = self._index
            if item_type != self._answer.item["type"]:
                if item_type in _TEXT_ITEMS:
                    raise NotResumable("the worker may have lost track of its reasoning")
                self._first_index += 1
                before = self._close_open_item()
        if "output_index" in payload:
            payload["output_index"] += self._first_index
        if self._open_text is None:
            return [*before, payload]
        return self._continue_open_item(payload, self._open_text)

    def _continue_open_item(self, payload: Json, texts: list[str]) -> list[Json]:
        kind = payload["type"]
        if kind == _ITEM_DONE:
            return self._close_open_item()
        if "response" in payload:
            return [*self._close_open_item(), payload]
        if kind not in (_TEXT_DELTA, _REASONING_DELTA):
            return []  # the client has had its opening, and its closing must have the whole text
        text = self._seam.new_text(payload["delta"], is_reasoning=kind == _REASONING_DELTA)
        texts.append(text)
        return [payload | {"delta": text, "item_id": self._answer.item["id"]}] if text else []

    def _close_open_item(self) -> list[Json]:
        self._seam.end_text()
        text = "".join(self._open_text or ())
        self._open_text = None
        item = self._answer.item
        place = {"output_index": self._index, "item_id": item["id"], "content_index": 0}
        part: Json = {"type": "output_text", "text": text, "annotations": [], "logprobs": None}
        text_done: Json = {"type": "response.output_text.done", "text": text, "logprobs": []}
        if item["type"] == "reasoning":
            part = {"type": "reasoning_text", "text": text}
            text_done = {"type": "response.reasoning_text.done", "text": text}
        done = item | {"content": [part], "status": "completed"}
        return [
            text_done | place,
            {"type": "response.content_part.done", "part": part, **place},
            {"type": _ITEM_DONE, "output_index": self._index, "item": done},
        ]

    def _count_from_start(self, response: Json) -> None:
        response |= self._answer.head | {"output": self._items}
        usage = response.get("usage")
        if not usage:
            return
        prompt_tokens = len(self._rest.prompt)
        output_tokens = usage["output_tokens"] + len(self._rest.generated)
        usage |= {"input_tokens": prompt_tokens, "output_tokens": output_tokens}
        usage["total_tokens"] = prompt_tokens + output_tokens
        inputs = usage.get("input_tokens_details") or {}
        outputs = usage.get("output_tokens_details") or {}
        limit_hit(inputs, "cache_write_tokens", prompt_tokens)
        outputs["reasoning_tokens"] = outputs.get("reasoning_tokens", 0) + self._rest.reasoning_tokens
        # vLLM's own lists, for an answer of one turn.
        for details, key, tokens in (
            (inputs, "input_tokens_per_turn", prompt_tokens),
            (inputs, "cached_tokens_per_turn", inputs.get("cached_tokens")),
            (outputs, "output_tokens_per_turn", output_tokens),
        ):
            if details.get(key):
                details[key] = [tokens]
