"""The subcommands of ``nanwatch``."""
