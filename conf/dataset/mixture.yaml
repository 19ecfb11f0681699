# @package _global_
# Named text sources, drawn by weight. Each one's validation loss is logged as val/NAME/loss.
#   +dataset.sources.old.path=old.txt +dataset.sources.old.weight=0.25 +dataset.sources.new.path=new.txt
defaults:
  - override /model: gpt_tiny

dataset:
  _target_: runner.data.text.mixture.load_mixture
  # Each source has a weight (default 1; 0 only scores it), a type (text, the default, or hub_text, stdlib, tokens or
  # chat), and the keys of the data set of that name, such as path. It may have its own val_fraction and val_tokens.
  sources: {}
  tokenizer: ${if_hf:auto,null}  # null is bytes for text; or a model's name on the Hub, or a tokenizer.json
  special_tokens: declared  # the model's BOS, EOS and turn tokens; guessed ignores what it declares
  context: 128        # tokens in a sequence
  val_fraction: 0.05  # the fraction of a source that is held out, where it has no validation split
  val_tokens: 65536   # the maximum number of tokens that an evaluation scores in each source
  cache: null         # the token cache's directory; null is anytime-runner in the user's cache directory
