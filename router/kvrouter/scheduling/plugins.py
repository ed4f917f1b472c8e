"""Makes a policy from its name."""

from kvrouter.plugins import load_plugin
from kvrouter.scheduling.contract import Policy


def load_policy(name: str, **options: float) -> Policy:
    """Raises InputError, naming the policies that there are."""
    return load_plugin("policies", name, Policy)(**options)
