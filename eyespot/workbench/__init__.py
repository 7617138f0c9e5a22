"""The browser workbench of `eyespot open`, which runs a study from photographs to results."""
