"""The search space, the search, a trial, and the pool of processes that trains the runs."""
