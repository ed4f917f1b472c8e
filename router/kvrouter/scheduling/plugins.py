"""Finds policies, the built-in ones included, by their entry points."""

from importlib.metadata import entry_points

from kvrouter.errors import InputError
from kvrouter.scheduling.contract import Policy

GROUP = "kvrouter.policies"


def load_policy(name: str, **options: float) -> Policy:
    """Raises InputError, naming the policies that there are."""
    installed = entry_points(group=GROUP)
    if name not in installed.names:
        raise InputError(f"unknown policy {name!r}; choose from {', '.join(sorted(installed.names))}")
    policy = installed[name].load()(**options)
    if not isinstance(policy, Policy):
        raise InputError(f"policy {name!r} is not a subclass of kvrouter.Policy")
    return policy
