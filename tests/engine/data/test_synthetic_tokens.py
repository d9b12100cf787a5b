"""Generated token ids resemble text, and are tokenized text where the tokenizer is known."""

import numpy as np
import pytest
import tokenizers

from burnish.engine.data.discovery import list_data_files
from burnish.engine.data.spec import DataSpec
from burnish.engine.data.synthetic.sample_text import SENTENCES
from burnish.engine.support.errors import DataError
from support.data import open_test_data
from support.errors import raises_code
from support.models import parse_model, random_normal

PAD_ID, START_ID, END_ID = 1, 2, 3


def create_encoder(vocabulary_size, dims="batch,sequence", other_inputs=("attention_mask", "position_ids")):
    inputs = ", ".join(f"int64[{dims}] {name}" for name in ("input_ids", *other_inputs))
    text = f"g ({inputs}) => (float[{dims},1] y) {{ y = Gather(table, input_ids) }}"
    return parse_model(text, table=random_normal(0, vocabulary_size, 1))


def list_sequences(dataset):
    return [
        ids[mask == 1]
        for batch in dataset
        for ids, mask in zip(batch.feed["input_ids"], batch.feed["attention_mask"], strict=True)
    ]


@pytest.fixture
def tokenizer(tmp_path):
    words = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", *sorted({word for text in SENTENCES for word in text.split()})]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = tokenizers.processors.BertProcessing(("[SEP]", END_ID), ("[CLS]", START_ID))
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tokenizer


def test_ids_are_zipf_distributed_with_delimiters_and_repeats(tmp_path):
    dataset = open_test_data(create_encoder(30_000), tmp_path, samples=64)
    sequences = list_sequences(dataset)
    decade_counts = np.histogram(np.concatenate(sequences), [0, 10, 100, 1000, 10_000, 30_000])[0]
    assert decade_counts.min() > decade_counts.sum() / 10
    assert {1, 2, 102, 29_999} <= {ids[-1] for ids in sequences}
    assert {0, 1, 101} <= {ids[0] for ids in sequences}
    assert sum(len(set(ids)) < len(ids) for ids in sequences) > 32
    assert len({len(ids) for ids in sequences}) > 8
    assert "Zipf" in dataset.description


def test_padding_is_on_either_side_and_agrees_with_ids_and_positions(tmp_path):
    ends = set()
    for batch in open_test_data(create_encoder(500), tmp_path, batch_size=2):
        mask = batch.feed["attention_mask"]
        assert not batch.feed["input_ids"][mask == 0].any()
        for row, positions in zip(mask, batch.feed["position_ids"], strict=True):
            assert positions[row == 1].tolist() == list(range(row.sum()))
            ends.add((row[0], row[-1]))
    assert ends == {(1, 0), (0, 1), (1, 1)}


def test_time_major_sequences_are_delimited_along_the_time_axis(tmp_path):
    dataset = open_test_data(create_encoder(500, "sequence,batch", ()), tmp_path, batch_axis=1, batch_size=5)
    assert dataset[0].feed["input_ids"][-1, :3].tolist() == [1, 2, 2]


@pytest.mark.parametrize("model_path", ["model.onnx", "onnx/model.onnx", None])
def test_known_tokenizer_gives_text(model_path, tokenizer, tmp_path):
    options = {"model_location": str(tmp_path / model_path)} if model_path else {"tokenizer": str(tmp_path)}
    dataset = open_test_data(create_encoder(tokenizer.get_vocab_size() + 5), tmp_path, batch_size=2, **options)
    for ids in list_sequences(dataset):
        assert (ids[0], ids[-1]) == (START_ID, END_ID)
        text = " ".join(map(tokenizer.id_to_token, ids[1:-1]))
        sentences = [" ".join(sentence.split()) for sentence in SENTENCES]
        assert any(text.startswith(sentence) for sentence in sentences)
    assert set(dataset[0].feed["input_ids"][:, -1]) == {PAD_ID}
    assert "built-in sentences" in dataset.description
    (feed,) = dataset.extreme_feeds.values()
    rows = [ids[mask == 1].tolist() for ids, mask in zip(feed["input_ids"], feed["attention_mask"], strict=True)]
    assert rows == [tokenizer.encode(sentence).ids for sentence in SENTENCES]


@pytest.mark.parametrize("vocabulary_size", [50, 50_000])
def test_tokenizer_of_another_model_is_ignored(vocabulary_size, tokenizer, tmp_path):
    dataset = open_test_data(create_encoder(vocabulary_size), tmp_path, model_location=str(tmp_path / "model.onnx"))
    assert "Zipf" in dataset.description


def test_stated_tokenizer_must_fit_and_is_a_data_file(tokenizer, tmp_path):
    with raises_code("vocabulary_mismatch", DataError, r"50 rows"):
        open_test_data(create_encoder(50), tmp_path, tokenizer=str(tmp_path))
    assert list_data_files(DataSpec(tokenizer=str(tmp_path))) == [tmp_path / "tokenizer.json"]


def test_damaged_tokenizer_is_an_error_only_if_stated(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{")
    assert (
        "Zipf" in open_test_data(create_encoder(50), tmp_path, model_location=str(tmp_path / "model.onnx")).description
    )
    with pytest.raises(DataError, match="cannot be read"):
        open_test_data(create_encoder(50), tmp_path, tokenizer=str(tmp_path))


def test_text_data_uses_the_tokenizer_beside_the_model(tokenizer, tmp_path):
    (tmp_path / "lines.txt").write_text("Why not?\n")
    model, location = create_encoder(tokenizer.get_vocab_size()), str(tmp_path / "model.onnx")
    dataset = open_test_data(model, tmp_path, path=tmp_path / "lines.txt", model_location=location)
    assert dataset[0].feed["input_ids"].tolist() == [tokenizer.encode("Why not?").ids]


def test_frequent_tokens_are_an_extreme_feed_where_the_batch_is_dynamic(tmp_path):
    (feed,) = open_test_data(create_encoder(30_000), tmp_path).extreme_feeds.values()
    assert {value.shape for value in feed.values()} == {(64, 24)}
    assert feed["input_ids"].max() < 512
    assert feed["attention_mask"].all()
    assert not open_test_data(create_encoder(256), tmp_path).extreme_feeds
    assert not open_test_data(create_encoder(30_000, "1,sequence"), tmp_path).extreme_feeds
    assert not open_test_data(create_encoder(30_000), tmp_path, fixed={"batch": 2}).extreme_feeds
