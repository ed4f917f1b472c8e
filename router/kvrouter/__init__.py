"""kvrouter's public Python surface: the contracts of policies and of connectors."""

from kvrouter.scheduling.contract import (
    SLO,
    Claim,
    Copy,
    Decision,
    Flight,
    Hit,
    Policy,
    Refuse,
    Request,
    Send,
    Wait,
    Warm,
    Worker,
)
from kvrouter.vllm.connectors import Connector, Transfer

__all__ = [
    "SLO",
    "Claim",
    "Connector",
    "Copy",
    "Decision",
    "Flight",
    "Hit",
    "Policy",
    "Refuse",
    "Request",
    "Send",
    "Transfer",
    "Wait",
    "Warm",
    "Worker",
]
