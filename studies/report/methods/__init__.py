"""The methods section: paragraphs that users can adapt for a paper, with references."""
