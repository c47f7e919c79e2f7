"""The subcommands: one module each, with `add_arguments(parser)` and `execute(arguments)`."""
