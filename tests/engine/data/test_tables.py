import json

import pytest

from burnish.engine.support.errors import DataError
from support.data import get_labels_by_sample, open_test_data
from support.errors import raises_code
from support.models import parse_model, random_normal
from support.vocabularies import WORDS, to_words, write_vocabulary


def create_classifier(class_count=2, row_count=len(WORDS)):  # noqa: B008
    graph = f"""g (int64[batch,sequence] input_ids, int64[batch,sequence] token_type_ids)
        => (float[batch,{class_count}] y) {{
        rows = Gather(table, input_ids)
        y = ReduceMax <axes = [1], keepdims = 0> (rows)
    }}"""
    return parse_model(graph, table=random_normal(0, row_count, class_count))


@pytest.fixture
def open_table(tmp_path):
    write_vocabulary(tmp_path / "model")

    def open_file(name, content, model=None, **options):
        (tmp_path / name).write_bytes(content.encode())
        model = model or create_classifier()
        return open_test_data(model, tmp_path, path=tmp_path / name, model_location=str(tmp_path / "model"), **options)

    return open_file


def list_texts(dataset):
    return [to_words(row) for batch in dataset for row in batch.feed["input_ids"]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'idx,sentence,label\n0,"Good, films",1\n1,bad,0\n'),
        ("a.csv", '\ufeffSentence ; Label\r\n"Good,\r\nfilms";1.0\r\n;\r\nbad;0\r\n'),
        ("a.csv", "Reviews of May\n\nsep=;\ntext;label\nGood, films;1\ntext;label\nbad;0\n"),
        ("a.tsv", "label\ttext\n1\tGood, films\n0\tbad\n"),
        ("a.jsonl", '{"text": "Good, films", "label": true}\n\n{"label": 0, "text": "bad"}'),
    ],
)
def test_text_and_label_columns_are_found(open_table, name, content):
    data = open_table(name, content)
    assert list_texts(data) == ["[CLS] good , film ##s [SEP]", "[CLS] bad [SEP]"]
    assert list(get_labels_by_sample(data).values()) == [1, 0]


def test_unescaped_quotation_mark_in_a_tsv_file_is_text(open_table):
    assert open_table("a.tsv", 'text\tlabel\n"good film\t1\nbad\t0\n').sample_count == 2


def test_named_columns_replace_the_usual_ones(open_table):
    data = open_table("a.csv", "text,My Notes,label,stars\nbad,good,x,1\n", text=("my notes",), label="stars")
    assert (list_texts(data), get_labels_by_sample(data)) == (["[CLS] good [SEP]"], {"line 2": 1})


def test_label_names_are_looked_up_in_the_config_of_the_model(open_table, tmp_path):
    (tmp_path / "model" / "config.json").write_text(json.dumps({"id2label": {"0": "POSITIVE", "1": "NEGATIVE"}}))
    data = open_table("a.csv", "text,label\ngood,positive\nbad,negative\n")
    assert (get_labels_by_sample(data), data.sorted_classes) == ({"line 2": 0, "line 3": 1}, 0)


@pytest.mark.parametrize(("header", "options"), [("query,passage", {}), ("a,b", {"text": ("a", "b")})])
def test_pair_has_two_segments_and_a_score_is_no_label(open_table, header, options):
    data = open_table("a.csv", f"{header},label\ngood,bad film,0.7\n", create_classifier(1), **options)
    assert list_texts(data) == ["[CLS] good [SEP] bad film [SEP]"]
    assert (data[0].feed["token_type_ids"].tolist(), data.labelled) == ([[0, 0, 0, 1, 1, 1]], False)


@pytest.mark.parametrize(
    ("name", "content", "code", "message"),
    [
        ("a.csv", "good film,1\nbad,0\n", "unknown_column", r"'good_film', '1'. Set `data.text`"),
        ("a.csv", "text,text\ngood,bad\n", "unknown_column", "several columns 'text'"),
        ("a.csv", "text,label\ngood, film,1\n", "extra_cells", "line 2"),
        ("a.csv", 'text,label\ngood,1\n"bad,0\nfilm,1\n', "invalid_csv", "line 3"),
        ("a.csv", "text,label\ngood,1\nbad\n", "invalid_cell", "line 3: 'label' is empty"),
        ("a.csv", "text,label\n", "no_samples", "no text"),
        ("a.csv", "", "no_samples", "no rows"),
        ("a.jsonl", '{"text": "good"}\n["bad"]\n', "invalid_json", "line 2"),
        ("a.jsonl", '{"text": "good"}\n{"text": {"en": "bad"}}\n', "invalid_cell", "line 2: 'text' is a JSON dict"),
    ],
)
def test_bad_table_is_refused_with_its_line(open_table, name, content, code, message):
    with raises_code(code, DataError, message):
        open_table(name, content)


@pytest.mark.parametrize(("row_count", "message"), [(len(WORDS) - 1, "id 11"), (4096, "12 tokens.*4,096 rows")])
def test_wrong_tokenizer_is_refused_even_if_the_ids_fit(open_table, row_count, message):
    with raises_code("vocabulary_mismatch", DataError, message):
        open_table("a.csv", "text\ngood\n", create_classifier(row_count=row_count))


def test_tokenizer_of_the_same_size_is_compared_with_that_of_the_model(open_table, tmp_path):
    (tmp_path / "model" / "config.json").write_text("{}")
    other = write_vocabulary(tmp_path / "other", WORDS[::-1])
    with raises_code("vocabulary_mismatch", DataError, "the model's"):
        open_table("a.csv", "text\ngood\n", tokenizer=str(other))


def test_vocabulary_is_cased_if_its_settings_say_so(open_table, tmp_path):
    write_vocabulary(tmp_path / "model", do_lower_case=False)
    assert list_texts(open_table("a.csv", "text\nGood good\n")) == ["[CLS] [UNK] good [SEP]"]
