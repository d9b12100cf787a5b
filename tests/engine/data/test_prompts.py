import json

import numpy as np
import pytest

from burnish.engine.data.spec import DataSpec
from burnish.engine.data.tokenization import load_token_decoder
from burnish.engine.support.errors import DataError
from burnish.engine.support.progress import Progress
from support.data import open_test_data, write_npz_file
from support.errors import raises_code
from support.models import parse_model, random_normal
from support.vocabularies import CHAT_TEMPLATE, WORDS, to_words, write_vocabulary

DECODER = parse_model(
    """g (int64[batch,length] input_ids, int64[batch,total] attention_mask, int64[batch,length] position_ids,
        float[batch,2,past,head_size] past_key) => (float[batch,length,12] logits) {
        logits = Gather(table, input_ids)
    }""",
    table=random_normal(0, len(WORDS), len(WORDS)),
)


@pytest.fixture
def open_prompts(tmp_path):
    def open_file(content, name="prompts.txt", template=CHAT_TEMPLATE, **options):
        write_vocabulary(tmp_path / "model", chat_template=template, cls_token={"content": "[CLS]"})
        if content is not None:
            (path := tmp_path / name).write_text(content)
            options["path"] = path
        return open_test_data(DECODER, tmp_path, model_location=str(tmp_path / "model"), task="generation", **options)

    return open_file


def list_texts(batch):
    return list(map(to_words, batch.feed["input_ids"]))


def test_prompts_go_through_the_template_and_are_padded_on_the_left(open_prompts):
    data = open_prompts("good film\nbad\n", batch_size=2)
    assert list(data[0].feed) == ["input_ids", "attention_mask"]
    assert list_texts(data[0]) == ["[CLS] user : good film assistant :", "[PAD] [CLS] user : bad assistant :"]
    assert data[0].feed["attention_mask"][:, 0].tolist() == [1, 0]
    assert "with the chat template" in data.description


def test_long_prompt_keeps_its_end(open_prompts):
    assert list_texts(open_prompts("good film bad\n", max_tokens=3)[0]) == ["bad assistant :"]


@pytest.mark.parametrize("options", [{"chat": False}, {"template": None}])
def test_plain_prompt_has_the_special_tokens_of_the_tokenizer(open_prompts, options):
    assert list_texts(open_prompts("good\n", **options)[0]) == ["[CLS] good [SEP]"]


def test_template_file_overrides_the_settings(open_prompts, tmp_path):
    write_vocabulary(tmp_path / "model")
    template = "{% generation %}{{ messages[0].content }} film{% endgeneration %}"
    (tmp_path / "model" / "chat_template.jinja").write_text(template)
    assert list_texts(open_prompts("good\n")[0]) == ["good film"]


def test_final_reply_of_a_conversation_is_its_reference(open_prompts):
    messages = [{"role": role, "content": text} for role, text in (("user", "good"), ("assistant", "A film."))]
    batch = open_prompts(json.dumps({"messages": messages}), "chat.jsonl")[0]
    assert (list_texts(batch), batch.references) == (["[CLS] user : good assistant :"], ("A film.",))


def test_reference_column_is_read_and_a_label_is_not(open_prompts):
    data = open_prompts("prompt,completion,label\ngood,A film.,x\n", "prompts.csv")
    assert (data[0].references, data.labelled) == (("A film.",), False)


def test_template_syntax_in_a_prompt_is_text(open_prompts):
    assert "film" not in list_texts(open_prompts("{{ 'fi' + 'lm' }}\n")[0])[0]


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages.__class__.__mro__ }}",
        "{{ messages.clear() }}",
        "{% include 'vocab.txt' %}",
        "{{ 'good' * 100000000 }}",
        "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
        "{% set text = 'x' * 99999 %}{% for a in text %}{% for b in text %}{% endfor %}{% endfor %}",
        "{{ raise_exception('Roles must alternate') }}",
    ],
)
def test_template_runs_in_a_bounded_sandbox(open_prompts, template):
    with raises_code("template_failed", DataError, r"prompts\.txt, line 1"):
        open_prompts("good\n", template=template)


@pytest.mark.parametrize(
    ("messages", "options", "code"),
    [
        ([{"role": "user", "content": "good"}], {"template": None}, "no_chat_template"),
        ([{"role": "user", "content": "good"}], {"template": "{% if %}"}, "invalid_template"),
        ([{"role": "user", "content": "good"}], {"template": "{% break %}"}, "invalid_template"),
        ([{"role": "user", "content": "good"}], {"template": ["default"]}, "no_chat_template"),
        ([{"role": "user", "content": "good \ud83d"}], {}, "invalid_encoding"),
        ([{"from": "human", "value": "good"}], {}, "invalid_messages"),
        ([], {}, "invalid_messages"),
    ],
)
def test_bad_conversation_is_refused(open_prompts, messages, options, code):
    with raises_code(code, DataError):
        open_prompts(json.dumps({"messages": messages}), "chat.jsonl", **options)


def test_builtin_prompts_are_used_without_data(open_prompts):
    data = open_prompts(None)
    assert (data.generated, data.unscaled_inputs) == (True, ())
    assert all(list_texts(batch)[0].endswith("assistant :") for batch in data)


def test_arrays_need_only_the_token_ids(open_prompts, tmp_path):
    data = open_prompts(None, path=write_npz_file(tmp_path / "prompts.npz", input_ids=np.ones((3, 4), np.int64)))
    assert (len(data), list(data[0].feed)) == (3, ["input_ids"])


def test_tokens_are_decoded_without_the_special_ones(tmp_path):
    assert load_token_decoder(DataSpec(), str(tmp_path / "none"), Progress()) is None
    decode_tokens = load_token_decoder(DataSpec(tokenizer=str(write_vocabulary(tmp_path))), "", Progress())
    assert decode_tokens(np.array([2, 4, 6, 7, 3])) == "good films"
