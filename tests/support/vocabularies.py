"""Small tokenizers, written as the files of a model's directory."""

import json

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "good", "bad", "film", "##s", "user", "assistant", ":", ","]
CHAT_TEMPLATE = (
    "{{ cls_token }}{% for message in messages %} {{ message.role }} : {{ message.content }}{% endfor %}"
    "{% if add_generation_prompt %} assistant :{% endif %}"
)


def write_vocabulary(directory, words=WORDS, **settings):
    """Write a WordPiece vocab.txt, with `settings` in a tokenizer_config.json."""
    directory.mkdir(exist_ok=True)
    (directory / "vocab.txt").write_text("\n".join(words) + "\n", encoding="utf-8")
    if settings:
        (directory / "tokenizer_config.json").write_text(json.dumps(settings))
    return directory / "vocab.txt"


def to_words(token_ids):
    return " ".join(WORDS[token_id] for token_id in token_ids)
