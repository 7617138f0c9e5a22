"""The stages of a fit. Each reads earlier stages' files and writes to its own directory."""
