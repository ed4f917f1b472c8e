"""Lets NIXL's progress thread sleep until its sockets wake it. vLLM's Python runs this.

NIXL's Python API sets that thread's longest sleep to zero, so an idle worker spins on a whole core.
"""

import sys

from vllm.distributed.nixl_utils import NixlWrapper

LONGEST_SLEEP_MICROSECONDS = 10_000

_bindings = sys.modules[NixlWrapper.__module__].nixlBind
_new_agent = _bindings.nixlAgent


def _new_quiet_agent(name, config):
    config.pthrDelay = LONGEST_SLEEP_MICROSECONDS
    return _new_agent(name, config)


_bindings.nixlAgent = _new_quiet_agent


class Extension:
    """Naming it in --worker-extension-cls makes vLLM import this module before it sets up NIXL."""
