"""kvrouter's public Python surface: the policy contract."""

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

__all__ = ["SLO", "Claim", "Decision", "Flight", "Policy", "Refuse", "Request", "Send", "Warm", "Worker"]
