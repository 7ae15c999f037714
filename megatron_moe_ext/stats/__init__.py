"""Expert load: counts, metrics, their files and their report."""
