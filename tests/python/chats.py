"""A tiny model that chats, with a token for each character."""

import string

import tokenizers
import torch
import transformers

from helpers import JAMBA, tiny_model

DOCUMENT = " ".join(f"Tide {i} is {i * i}." for i in range(22))
_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)


def chat_model(family="llama", **overrides):
    """The model and its tokenizer. It writes only letters, and never ends an answer."""
    names = ["<pad>", "<s>", "</s>", *string.digits, *string.punctuation, " ", "\n"]
    vocabulary = {name: i for i, name in enumerate([*names, *string.ascii_letters])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    core.decoder = tokenizers.decoders.Fuse()
    core.add_special_tokens(names[:3])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=_TEMPLATE)
    if family == "jamba":
        overrides |= JAMBA
    model = tiny_model(family, vocab_size=len(vocabulary), **overrides)
    model.generation_config.suppress_tokens = list(range(len(names)))
    return model, tokenizer


def user(text):
    return {"role": "user", "content": text}


def stock_answer(model, tokenizer, messages, count):
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    output = model.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)
    return tokenizer.decode(output[0, len(ids) :])
