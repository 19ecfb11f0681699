# @package _global_
# Any text data set on the Hugging Face Hub, streamed.
defaults:
  - override /model: gpt_tiny

dataset:
  _target_: runner.data.text.sources.load_hub_text
  name: ???                # the data set's name on the Hub
  config: null             # its configuration, where it has several
  revision: null           # a branch, tag or commit; null is the main branch
  path: null               # a local copy of the data set, with the Hub's layout; null downloads it
  column: text             # the column that contains the text
  train_split: train       # the split to train on
  val_split: null          # null holds out part of the training split
  test_split: null         # scored only for the final model
  tokenizer: ${if_hf:auto,bytes}  # bytes, a model's name on the Hub, or a tokenizer.json; auto is the model's
  special_tokens: declared  # the model's BOS, EOS and turn tokens; guessed ignores what it declares
  mark_ends: true          # put the BOS and EOS tokens around each row
  context: 128             # tokens in a sequence
  val_fraction: 0.05       # the fraction held out, where there is no validation split
  val_tokens: 65536        # the maximum number of tokens that an evaluation scores
  max_tokens: 100_000_000  # stop reading after this many tokens; null reads all
  cache: null              # the token cache's directory; null is anytime-runner in the user's cache directory
