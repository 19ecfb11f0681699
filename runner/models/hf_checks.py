"""Checks that a transformers model is compatible with the data set."""

import math
from typing import Any

import torch

from runner.data.text.encoders import Encoder, TokenizerEncoder
from runner.data.text.tokenizer_files import TOKENIZER, find_added_token_id
from runner.errors import UserError
from runner.models.hf_files import PretrainedFiles


def check_text_config(
    model_config: Any, vocab_size: int, context: int, encoder: Encoder | None, files: PretrainedFiles
) -> None:
    """`vocab_size`, `context` and `encoder` are the data set's. If `encoder` is None, the tokenizer is not checked."""
    files.get_auto_class(model_config, for_text=True)  # raises unless it is a causal language model
    text_config, name = model_config.get_text_config(), files.name
    if vocab_size > text_config.vocab_size:
        raise UserError(f"dataset.tokenizer has {vocab_size:,} tokens, and {name} only {text_config.vocab_size:,}")
    max_length = getattr(text_config, "max_position_embeddings", None) or getattr(text_config, "max_seq_len", math.inf)
    if context > max_length > 0:
        raise UserError(f"dataset.context={context} is more than the {max_length:,} positions of {name}")
    if encoder is not None and encoder.name != name:
        _check_tokenizer(encoder, getattr(text_config, "eos_token_id", None), files)


def _check_tokenizer(encoder: Encoder, eos_ids: int | list[int] | None, files: PretrainedFiles) -> None:
    """Check an `encoder` that was not loaded from `files`. `eos_ids` are those of the model's config."""
    if files.has_file(TOKENIZER):
        model_encoder = TokenizerEncoder(files.name)
        vocabulary = encoder.tokenizer.get_vocab() if isinstance(encoder, TokenizerEncoder) else {}
        if not model_encoder.tokenizer.get_vocab().items() <= vocabulary.items():
            raise UserError(
                f"dataset.tokenizer={encoder.name} is not the tokenizer that {files.name} was trained with."
                " Leave it out, or set model.pretrained=false"
            )
        eos_ids = model_encoder.declared_eos_id
    if isinstance(encoder, TokenizerEncoder) and encoder.special_tokens == "declared":
        eos_id = find_added_token_id(eos_ids, encoder.tokenizer)
        if encoder.declared_eos_id is None and eos_id not in (None, encoder.eos_id):
            raise UserError(
                f"{files.name} ends a document with {encoder.tokenizer.id_to_token(eos_id)}, and"
                f" dataset.tokenizer={encoder.name} declares no eos_token."
                " Give a directory with both tokenizer.json and tokenizer_config.json"
            )


@torch.no_grad()
def check_causal_attention(model: Any, name: str) -> None:
    """transformers also loads an encoder such as BERT as a language model, which would attend to its targets."""
    first, second = (model(torch.tensor([[5, 6, 7, last_token]])).logits[0, :-1] for last_token in (8, 9))
    if (first - second).abs().max() > 1e-4 * first.std():
        raise UserError(f"{name} is not a causal language model: its predictions depend on later tokens")


@torch.no_grad()
def check_image_shape(model: Any, channels: int, image_size: int, name: str) -> None:
    try:
        model(torch.zeros(1, channels, image_size, image_size))
    except (AssertionError, RuntimeError, ValueError) as error:
        raise UserError(
            f"{name} does not take images of {channels}×{image_size}×{image_size} ({error})."
            " Leave out dataset.image_size and dataset.channels"
        ) from None
