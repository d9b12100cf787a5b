import pytest
import tokenizers

from burnish.engine.support.errors import DataError
from support.data import RecordingProgress, get_labels_by_sample, open_test_data
from support.errors import raises_code
from support.models import parse_model, random_normal

WORDS = ["[UNK]", "[PAD]", "good", "bad", "film", "007"]


def create_encoder(length="sequence", rows=6, extra=""):
    inputs = f"int64[batch,{length}] words, int32[batch,{length}] attention_mask{extra}"
    return parse_model(
        f"g ({inputs}) => (float[batch,{length},2] y) {{ y = Gather(table, words) }}", table=random_normal(0, rows, 2)
    )


@pytest.fixture
def text(tmp_path):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "lines.txt").write_bytes("\ufeffgood 007 film\r\n\r\nbad\r\n".encode())
    return {"path": tmp_path / "lines.txt", "tokenizer": str(tmp_path)}


def test_lines_are_padded_to_the_longest_of_their_batch(tmp_path, text):
    (tmp_path / "labels.txt").write_text("1\n0\n")
    data = open_test_data(create_encoder(), tmp_path, batch_size=2, labels=tmp_path / "labels.txt", **text)
    assert data[0].feed["words"].tolist() == [[2, 5, 4], [3, 1, 1]]
    assert data[0].feed["attention_mask"].tolist() == [[1, 1, 1], [1, 0, 0]]
    assert get_labels_by_sample(data) == {"line 1": 1, "line 3": 0}


def test_a_fixed_length_pads_and_truncates_with_a_warning(tmp_path, text):
    listener = RecordingProgress()
    data = open_test_data(create_encoder(2), tmp_path, progress=listener, **text)
    assert [batch.feed["words"].tolist() for batch in data] == [[[2, 5]], [[3, 1]]]
    assert listener.messages == ["Some lines of lines.txt reach 2 tokens, and are truncated."]


def test_a_decoder_gets_positions_and_an_empty_cache(tmp_path, text):
    extra = ", int64[batch,sequence] position_ids, float[batch,2,past_length,4] past_key"
    feed = open_test_data(create_encoder(extra=extra), tmp_path, **text)[0].feed
    assert (feed["position_ids"].tolist(), feed["past_key"].shape) == ([[0, 1, 2]], (1, 2, 0, 4))


def test_a_string_input_takes_the_lines_as_they_are(tmp_path, text):
    data = open_test_data("string[N,1] x", tmp_path, path=text["path"], batch_size=2)
    assert data[0].feed["x"].tolist() == [["good 007 film"], ["bad"]]


def test_a_missing_or_foreign_tokenizer_is_refused(tmp_path, text):
    with pytest.raises(DataError, match=r"Set `data\.tokenizer`"):
        open_test_data(create_encoder(), tmp_path, path=text["path"])
    with pytest.raises(DataError, match=r"lines\.txt cannot be read.*tokenizer\.json"):
        open_test_data(create_encoder(), tmp_path, path=text["path"], tokenizer=str(text["path"]))
    with raises_code("vocabulary_mismatch", DataError, r"id 5.* 4 rows"):
        open_test_data(create_encoder(rows=4), tmp_path, **text)


def test_a_model_that_takes_the_sequence_first_is_refused(tmp_path, text):
    graph = "g (int64[sequence,batch] words) => (float[sequence,batch,2] y) { y = Gather(table, words) }"
    with pytest.raises(DataError, match=r"Text is fed as \[batch, sequence\]"):
        open_test_data(parse_model(graph, table=random_normal(0, 6, 2)), tmp_path, **text)
