"""The benchmark of local steps. docs/guides/slow-links.md has its results."""
