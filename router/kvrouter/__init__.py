"""kvrouter's public Python surface: the contracts of policies and of connectors."""

from kvrouter.scheduling.contract import (
    SLO,
    Claim,
    Decision,
    Flight,
    Policy,
    Refuse,
    Request,
    Send,
    Warm,
    Worker,
)
from kvrouter.vllm.connectors import Connector, Transfer

__all__ = [
    "SLO",
    "Claim",
    "Connector",
    "Decision",
    "Flight",
    "Policy",
    "Refuse",
    "Request",
    "Send",
    "Transfer",
    "Warm",
    "Worker",
]
