# @package _global_
# Your own file or directory: plain text, CSV, TSV, JSON lines or Parquet.
defaults:
  - override /model: gpt_tiny

dataset:
  _target_: runner.data.text.sources.load_text
  path: ???           # a file, or a directory of them
  val_path: null      # a file or a directory to validate on
  test_path: null     # like val_path, but scored only for the final model
  named_splits: true  # false reads a directory as one split, whatever the names in it
  column: null        # the column of a table that contains the text; null takes "text"
  tokenizer: ${if_hf:auto,bytes}  # bytes, a model's name on the Hub, or a tokenizer.json; auto is the model's
  special_tokens: declared  # the model's BOS, EOS and turn tokens; guessed ignores what it declares
  context: 128        # tokens in a sequence
  val_fraction: 0.05  # the fraction held out, where there is no validation split
  val_tokens: 65536   # the maximum number of tokens that an evaluation scores
  max_tokens: null    # stop reading after this many tokens; null reads all
  cache: null         # the token cache's directory; null is anytime-runner in the user's cache directory
