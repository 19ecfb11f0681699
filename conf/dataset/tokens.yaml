# @package _global_
# Pre-tokenised files, read in place: llm.c's and modded-nanogpt's shards, nanoGPT's train.bin and val.bin, or .npy.
defaults:
  - override /model: gpt_tiny

dataset:
  _target_: runner.data.text.token_files.load_tokens
  path: ???           # a file, or a directory of them
  val_path: null      # a file or a directory to validate on
  test_path: null     # like val_path, but scored only for the final model
  named_splits: true  # false reads a directory as one split, whatever the names in it
  vocab_size: null    # such as 50257 for GPT-2's tokens; null is the size of dataset.tokenizer
  tokenizer: ${if_hf:auto,null}  # the one that wrote the files, if known; it is exported with the model
  dtype: null         # of files with no header: uint8, uint16, uint32, int32 or int64; null is uint16
  context: 128        # tokens in a sequence
  val_fraction: 0.05  # the fraction held out at the end, where there is no validation split
  val_tokens: 65536   # the maximum number of tokens that an evaluation scores
