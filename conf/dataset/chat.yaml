# @package _global_
# Conversations: records of messages, of prompt and completion, or of Alpaca's fields. Only responses are in the loss.
defaults:
  - override /model: gpt_tiny

dataset:
  _target_: runner.data.text.chat.load_chat
  path: ???           # a JSON lines, JSON, Parquet, CSV or TSV file, or a directory of them
  val_path: null      # a file or a directory to validate on
  test_path: null     # like val_path, but scored only for the final model
  named_splits: true  # false reads a directory as one split, whatever the names in it
  tokenizer: ${if_hf:auto,bytes}  # bytes, a model's name on the Hub, or a tokenizer.json; auto is the model's
  context: 512        # tokens in a sequence; each record is padded or truncated to it
  val_fraction: 0.05  # the fraction of the records held out, where there is no validation split
  val_tokens: 65536   # an evaluation scores at most val_tokens / context records
  cache: null         # the token cache's directory; null is anytime-runner in the user's cache directory
