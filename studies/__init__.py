"""Analyses of codes and traits: statistics, reports, stimuli and simulated evolution."""
