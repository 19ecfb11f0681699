"""A run on disk: its identity, directory, records, checkpoint and exports, and migrations from earlier releases."""
