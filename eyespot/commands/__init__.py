"""The subcommands of `eyespot`, one per module. Each defers its slow imports until it runs."""
