"""Is one optimizer better than another? The project's one search, and the verdicts."""
