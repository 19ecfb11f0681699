"""Byte-level tokenizers with the special tokens and declarations of published model families."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}{% endfor %}"
)
DEEPSEEK_BOS, DEEPSEEK_EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
FAMILIES = {
    "gpt2": {"special": ["<|endoftext|>"], "model_config": {"bos_token_id": 256, "eos_token_id": 256}},
    "smollm": {
        "special": ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<filename>"],
        "config": {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "chat_template": CHATML},
    },
    "qwen": {
        "special": ["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        "config": {"bos_token": None, "eos_token": "<|im_end|>", "chat_template": CHATML},
        "model_config": {"bos_token_id": 256, "eos_token_id": 258},
    },
    "gemma": {
        "special": ["<eos>", "<bos>", "<start_of_turn>", "<end_of_turn>"],
        "added": ["</s>"],
        "prefix": "<bos>",
        "config": {"bos_token": "<bos>", "eos_token": "<eos>"},
        "template_file": "{{ bos_token }}{% for message in messages %}"
        "{{ '<start_of_turn>' + message.role + '\n' + message.content + '<end_of_turn>\n' }}{% endfor %}",
    },
    "deepseek": {
        "special": [DEEPSEEK_BOS, DEEPSEEK_EOS],
        "config": {
            "add_bos_token": True,
            "bos_token": {"__type": "AddedToken", "content": DEEPSEEK_BOS},
            "eos_token": {"__type": "AddedToken", "content": DEEPSEEK_EOS},
            "chat_template": "{{ bos_token }}{% for message in messages %}"
            "{{ message.role + ': ' + message.content + eos_token }}{% endfor %}",
        },
    },
    "llama2": {
        "special": ["<s>", "</s>"],
        "prefix": "<s>",
        "config": {
            "bos_token": "<s>",
            "eos_token": "</s>",
            "chat_template": "{% for message in messages %}{% if message.role == 'user' %}"
            "{{ bos_token + '[INST] ' + message.content + ' [/INST]' }}"
            "{% else %}{{ message.content + eos_token }}{% endif %}{% endfor %}",
        },
    },
}


def save_tokenizer(directory, special, added=(), prefix=None, config=None, model_config=None, template_file=None):
    """Ids 0 to 255 are bytes, and `special` follows from 256. The post-processor prepends `prefix`."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens(list(added))
    if prefix:
        special_tokens = [(prefix, tokenizer.token_to_id(prefix))]
        tokenizer.post_processor = processors.TemplateProcessing(f"{prefix} $A", special_tokens=special_tokens)
    directory.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(directory / "tokenizer.json"))
    for filename, content in {"tokenizer_config.json": config, "config.json": model_config}.items():
        if content:
            (directory / filename).write_text(json.dumps(content), encoding="utf-8")
    if template_file:
        (directory / "chat_template.jinja").write_text(template_file, encoding="utf-8")
    return str(directory)
