"""OpenAI's completions, and vLLM's own route for token ids."""

from collections.abc import Sequence

import msgspec

from kvrouter.protocols.body import Body
from kvrouter.protocols.choices import ChoicesRequest
from kvrouter.protocols.large_json import encode_numbers, encode_object
from kvrouter.protocols.prompts import Completion, Generate

COMPLETIONS = "/v1/completions"

# Like vLLM, they take "true" for true.
_COMPLETION = msgspec.json.Decoder(Completion, strict=False)
_GENERATE = msgspec.json.Decoder(Generate, strict=False)


class CompletionRequest(ChoicesRequest):
    path = COMPLETIONS

    @classmethod
    def for_one_token(cls, model: str, token_ids: Sequence[int], **fields: object) -> "CompletionRequest":
        """A call of the router's own, which prefills these ids."""
        prompt = encode_numbers(token_ids)
        data = encode_object({"model": model or None, "prompt": prompt, "max_tokens": 1, **fields})
        return cls(Body(data))

    @property
    def needs_tokenizer(self) -> bool:
        return b'"' in self._prompt_start(64)

    def prompt(self) -> Completion:
        return self.body.decoded(_COMPLETION)

    def _is_one_sequence(self) -> bool:
        return super()._is_one_sequence() and not self._is_batch()

    def _is_batch(self) -> bool:
        # A text, or a long list of ids, need not be decoded to tell.
        start = self._prompt_start(2)
        if start.startswith(b'"') or start[1:].isdigit():
            return False
        prompts = self.body.get("prompt")
        if isinstance(prompts, msgspec.Raw):
            return True  # it is too large to tell
        return isinstance(prompts, list) and len(prompts) > 1 and not isinstance(prompts[0], int)

    def _prompt_start(self, size: int) -> bytes:
        return bytes(memoryview(self.body.fields.get("prompt", b""))[:size])


class GenerateRequest(ChoicesRequest):
    splittable = False

    def _given_limit(self) -> object:
        sampling = self.body.get("sampling_params")
        return sampling.get("max_tokens") if isinstance(sampling, dict) else None

    def prompt(self) -> Generate:
        return self.body.decoded(_GENERATE)
