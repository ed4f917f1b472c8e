"""Routes that generate nothing: embeddings, scores, and counting tokens."""

from kvrouter.protocols.request import ApiRequest


class PoolingRequest(ApiRequest):
    """It is prefilled, and that is all."""


class TokenizeRequest(ApiRequest):
    runs_model = False
    has_slo = False
