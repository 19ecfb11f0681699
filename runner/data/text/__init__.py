"""Text data sets: from files or the Hub, through a tokenizer and the token cache, to `TextData`."""

from runner.data.text.data import TextData

__all__ = ["TextData"]
