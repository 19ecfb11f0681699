# @package _global_
# WikiText-103, raw, with its published validation and test splits.
defaults:
  - override /model: gpt_125m

dataset:
  _target_: runner.data.text.sources.load_hub_text
  name: Salesforce/wikitext         # the data set's name on the Hub
  config: wikitext-103-raw-v1       # its configuration, where it has several
  revision: null                    # a branch, tag or commit; null is the main branch
  path: null                        # a local copy of the data set, with the Hub's layout; null downloads it
  column: text                      # the column that contains the text
  train_split: train                # the split to train on
  val_split: validation             # null holds out part of the training split
  test_split: test                  # scored only for the final model
  tokenizer: ${if_hf:auto,openai-community/gpt2}  # bytes, a model's name on the Hub, or a tokenizer.json; auto is the model's
  special_tokens: declared          # the model's BOS, EOS and turn tokens; guessed ignores what it declares
  mark_ends: false                  # rows are lines of articles, so no end-of-text token follows them
  context: 1024                     # tokens in a sequence
  val_fraction: 0.05                # the fraction held out, where there is no validation split
  val_tokens: 1_048_576             # more than the validation split has, so all of it is scored
  max_tokens: null                  # stop reading after this many tokens; null reads all
  cache: null                       # the token cache's directory; null is anytime-runner in the user's cache directory
