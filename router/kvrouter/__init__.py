"""kvrouter's public Python surface: the contracts of policies and of connectors."""

from kvrouter.dispatch.connectors import Connector, Transfer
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
