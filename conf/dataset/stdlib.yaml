# @package _global_
# The source of the running Python's standard library, as bytes. It needs no download.
dataset:
  _target_: runner.data.text.stdlib.load_stdlib
  context: 128       # tokens in a sequence
  val_tokens: 65536  # the maximum number of tokens that an evaluation scores
  tokenizer: ${if_hf:auto,null}  # null is bytes; or a model's name on the Hub, or a tokenizer.json
  special_tokens: declared  # the model's BOS, EOS and turn tokens; guessed ignores what it declares
  cache: null        # the token cache's directory; null is anytime-runner in the user's cache directory
