"""The lab's subcommands: flags in, tables out. Each imports what is heavy only once it runs."""
