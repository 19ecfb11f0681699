"""The code that every method shares: the step, routing, stacks, iterates, collectives and serialization."""
