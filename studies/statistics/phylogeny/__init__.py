"""Phylogenetic comparative methods, which account for the shared ancestry of species."""
