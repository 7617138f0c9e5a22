"""List the images of a source and join them to a label table."""
