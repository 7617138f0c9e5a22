"""Train an atlas on a sample of a collection."""
