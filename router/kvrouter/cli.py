"""The `kvrouter` command."""

import argparse
import sys
from importlib import import_module

# A command's module has configure(parser) and run(args). Only the one that is called for is imported.
_COMMANDS = {
    "serve": ("kvrouter.serve", "route requests to vLLM workers"),
    "demo": ("kvrouter_loadtest.demo", "see the router at work on emulated workers, beside round robin"),
}


def main() -> int:
    parser = argparse.ArgumentParser(
        "kvrouter", description="A KV-cache-aware prefill/decode router for vLLM."
    )
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, (module_name, text) in _COMMANDS.items():
        # An abbreviation that works today would break when a later flag shares it.
        command = commands.add_parser(
            name, help=text, description=f"{text[0].upper()}{text[1:]}.", allow_abbrev=False
        )
        if sys.argv[1:2] == [name]:
            module = import_module(module_name)
            module.configure(command)
            command.set_defaults(run=module.run)
    args = parser.parse_args()
    try:
        return int(args.run(args))
    except KeyboardInterrupt:
        return 130
