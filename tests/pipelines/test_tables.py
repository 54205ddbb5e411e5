"""Reading tables, and converting them to vectors."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import sparse

from fastda.errors import UserError
from fastda.pipelines.tables.cells import read_numbers
from fastda.pipelines.tables.table import open_table
from fastda.pipelines.task import open_task, open_unlabelled
from tests.support.tables import create_frame

FRAME = create_frame()
CSV = FRAME.to_csv(index=False, lineterminator="\n")
HEADER, BODY = CSV.split("\n", 1)


def open_source(data):
    return open_task(data, data, None, "data")


SCHEMA = open_source(FRAME).table_schema


def convert_rows(data, schema=SCHEMA):
    return open_unlabelled(data, "data", table_schema=schema).array


@pytest.fixture
def write_text(tmp_path):
    def write(text, options=""):
        (tmp_path / "table.csv").write_bytes(text.encode())
        return f"{tmp_path / 'table.csv'}{options}"

    return write


def test_vector_has_numbers_then_indicators_then_categories():
    task = open_source(FRAME)
    schema, vectors = task.table_schema, task.source.array
    assert task.classes == ("healthy", "ill") and schema["ignored"] == {"patient_id": "an id"}
    assert schema["categories"] == {"city": ["oslo", "são paulo", "zürich"]}
    assert abs(schema["numbers"]["income"] - FRAME["income"].mean()) < FRAME["income"].std() / 8
    numbers = FRAME[["temperature", "income", "smoker"]].fillna(schema["numbers"])
    expected = np.c_[numbers, FRAME["income"].isna(), pd.get_dummies(FRAME["city"])].astype("f4")
    np.testing.assert_array_equal(vectors, expected)


SAVED_FORMS = {
    "plain": CSV,
    "index_column": FRAME.to_csv(),
    "semicolons_and_decimal_commas": FRAME.to_csv(index=False, sep=";", decimal=","),
    "quoted_decimal_commas": FRAME.to_csv(index=False, decimal=","),
    "tabs_and_markers": FRAME.to_csv(index=False, sep="\t", na_rep="#N/A"),
    "thousands": FRAME.assign(income=FRAME["income"].map("{:,}".format, "ignore")).to_csv(index=False),
    "byte_order_mark_and_crlf": "\ufeff" + CSV.replace("\n", "\r\n"),
    "title_and_blank_rows": f"sep=,\nWard 7,,,,,\n\n{HEADER}\n-,-,-,-,-,-\n{BODY},,,,,\n",
    "trailing_delimiter": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "repeated_header": CSV.replace("\n30,", f"\n{HEADER}\n30,"),
    "upper_case": HEADER.upper() + "\n" + BODY.replace("Oslo", "OSLO", 3).replace("True", "TRUE"),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_csv_forms_give_the_frames_vectors_and_labels(form, write_text):
    path, expected = write_text(SAVED_FORMS[form]), open_source(FRAME).source
    np.testing.assert_array_equal(open_source(path).source.array, expected.array)
    np.testing.assert_array_equal(open_source(path).source.labels, expected.labels)
    np.testing.assert_array_equal(convert_rows(path), expected.array)


def test_parquet_arrow_and_pairs_give_the_frames_vectors(tmp_path):
    FRAME.to_parquet(tmp_path / "table.parquet")
    renamed, expected = FRAME.rename(columns={"label": "diagnosis"}), open_source(FRAME).source
    pairs = (renamed, "diagnosis"), (renamed, renamed["diagnosis"]), (FRAME.iloc[:, :-1], list(FRAME["label"]))
    for data in (tmp_path / "table.parquet", pa.table(FRAME), FRAME.convert_dtypes(), *pairs):
        actual = open_source(data).source
        np.testing.assert_array_equal(actual.array, expected.array)
        np.testing.assert_array_equal(actual.labels, expected.labels)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a;label\n1.234;x\n2.500;y\n3;y\n", r"line 2, column 'a': '1.234' may have a decimal or a thousands"),
        ("a,label\n1,x\n2 kg,y\n3,y\n", r"line 3, column 'a': '2 kg' is not a finite number"),
        ("a,label\n1%,x\n2%,y\n", r"line 2, column 'a': '1%' is not"),
        ("a;b;label\n1,5;2,5;x\n2.5;3,5;y\n", r"line 3, column 'a': '2.5' is not .* ','"),
        ("a,label\n1,x\ninf,y\n", r"line 3, column 'a': 'inf'"),
        ("a,label\n1,x\n1e39,y\n", r"line 3, column 'a' exceeds the range of float32"),
        ("a,b,label\n1,2,x\n3,y\n4,5,y\n", r"line 3: 2 cells"),
        ("a,b,label\n1,2,x\n3,4,5,y\n4,5,y\n", r"line 3: 4 cells"),
        ('a,b,label\n1,2,x\n3,4,"y\n4,5,y\n', r"line 3: a quote"),
        ("a,b,label\n1,2,x\n3,4,\n", r"line 3, column 'label': no label"),
        ("a,b,label\n1,2,0.5\n3,4,1\n", r"line 2, column 'label': labels must be integers or names"),
        ("a,b,label\n1,2,x\n3,4,x.\n", r"'x.' and 'x' both occur"),
        ("name,b,label\np,2,x\nq,4,y\nTotal,6,\n", r"line 4: 'Total' starts a row of totals"),
        ("a,a,label\n1,2,x\n3,4,y\n", r"several columns named 'a'"),
        ("a,class,target\n1,x,p\n3,y,p\n", r"any of 'class', 'target' may contain the labels"),
        ("a,b,species\n1,2,x\n3,4,y\n", r"no label column .*::label=COLUMN"),
        ("0.5,1.5,0\n2.5,3.5,1\n", r"first row must name the columns"),
        ("file,a,label\n1.png,2,x\n2.png,4,y\n", r"::format=table"),
    ],
)
def test_ambiguous_or_malformed_csv_is_refused_with_its_cause(text, message, write_text):
    with pytest.raises(UserError, match=message):
        open_source(write_text(text))


def test_options_select_decimal_label_categories_and_ignored_columns(write_text):
    text = "file;a;code;leak;species\n" + "1.png;1.234;7;0;x\n2.png;2.500;9;1;y\n" * 5
    options = "::label=species::categorical=code::ignore=file,leak::decimal="
    assert open_source(write_text(text, options + ",")).source.array[:2].tolist() == [[1234, 1, 0], [2500, 0, 1]]
    assert open_source(write_text(text, options + ".")).source.array[1].tolist() == [2.5, 0, 1]


@given(st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=5), st.sampled_from([",.", ".,", " ,", "'."]))
def test_formatted_numbers_round_trip(values, separators):
    cells = [f"{value:,.4f}".translate(str.maketrans(",.", separators)) for value in values]
    actual = read_numbers(open_table(pd.DataFrame({"x": cells})), ["x"])[:, 0]
    assert actual.tolist() == [float(f"{value:.4f}") for value in values]


def test_ids_are_images_only_if_their_files_exist(write_text, tmp_path):
    path = write_text("id,age,label\n1,30,x\n2,40,y\n")
    assert open_source(path).source.array.tolist() == [[30], [40]]
    for name in ("1.png", "2.png"):
        Image.new("RGB", (8, 8)).save(tmp_path / name)
    assert open_source(path).source.get_path(0) == str(tmp_path / "1.png")
    assert open_source(f"{path}::format=table").source.vector_size == 1


@given(st.permutations(list(FRAME.columns)), st.integers(0, len(FRAME) - 1))
def test_row_vector_is_independent_of_column_order_and_other_rows(columns, row):
    actual = convert_rows(FRAME[columns].iloc[[row]].assign(extra=1))
    np.testing.assert_array_equal(actual[0], convert_rows(FRAME)[row])


def test_missing_column_is_named_and_unknown_category_is_zero(caplog):
    with pytest.raises(UserError, match="lacks the source's columns 'income'"):
        convert_rows(FRAME.drop(columns="income"))
    with pytest.raises(UserError, match="a Series is not a table"):
        convert_rows(FRAME.iloc[0])
    assert not convert_rows(FRAME.assign(city="Lima"))[:, -3:].any()
    assert "'lima'" in caplog.text


def test_text_column_of_mostly_rare_values_warns(caplog):
    open_source(FRAME.assign(weight=[f"{max(index, 5)} kg" for index in range(60)]))
    assert "'weight' is text" in caplog.text and "10% of the rows" in caplog.text


def test_ids_dates_and_label_copies_are_ignored():
    random = np.random.default_rng(0)
    extra = {
        "PassengerId": np.arange(60) // 10,
        "record": random.permutation(100)[:60],
        "name": [f"person {index}" for index in range(60)],
        "visit": "2024-01-31",
        "OrderDate": 45_000 + np.arange(60) // 3,
        "class_id": FRAME["label"] == "ill",
        "target": FRAME["label"] == "ill",
    }
    kept = {"width": random.permutation(10**6)[:60], "sales_to_date": random.random(60)}
    schema = open_source(FRAME.assign(**extra, **kept)).table_schema
    assert schema["ignored"].keys() == {"patient_id", *extra}


def test_schema_stores_no_value_of_a_single_row():
    frame = FRAME.iloc[:59].assign(rare=[0.123456] + [np.nan] * 58)
    frame.loc[0, "city"] = "Ushuaia"
    schema = open_source(frame).table_schema
    assert "ushuaia" not in json.dumps(schema).lower() and "rare" in schema["ignored"]
    assert all(schema["numbers"][name] not in (frame[name].mean(), frame[name].median()) for name in frame.columns[1:3])


def test_arrays_match_by_position_and_lists_expand(tmp_path):
    features, labels = np.random.default_rng(0).normal(size=(10, 3)).astype("f4"), np.arange(10) % 2
    np.savez(tmp_path / "target.npz", features=features, labels=labels)
    task = open_task((sparse.csr_array(features), labels), tmp_path / "target.npz", None, "data")
    embedded = open_source(pd.DataFrame({"embedding": list(features), "label": labels}))
    for dataset in (task.source, task.test, embedded.source):
        np.testing.assert_array_equal(dataset.array, features)
    with pytest.raises(UserError, match="has 2 feature columns, and the source has 3"):
        convert_rows(features[:, :2], task.table_schema)


def test_large_sparse_matrix_is_refused_with_the_limit():
    with pytest.raises(UserError, match=r"limited to 536,870,912 values .* 100,000 rows by 50,000 columns"):
        open_source((sparse.eye_array(100_000, 50_000, format="csr"), np.arange(100_000) % 2))


@pytest.mark.slow
def test_hugging_face_datasets_are_images_or_tables():
    import datasets

    labels = datasets.ClassLabel(names=["dog", "cat"])
    images = [Image.new("RGB", (8, 8), (value, 0, 0)) for value in (10, 20, 30)]
    data = datasets.Dataset.from_dict({"img": images, "label": [1, 0, 1]}).cast_column("label", labels)
    source = open_source(data).source
    assert [source.classes[label] for label in source.labels] == ["cat", "dog", "cat"]
    assert source.load_image(2).getpixel((0, 0)) == (30, 0, 0)
    assert open_task(data, data.remove_columns("label"), None, "data").test is None
    table = open_source(data.remove_columns("img").add_column("x", [0.5, 1.5, 2.5])).source
    assert (table.classes, table.array[:, 0].tolist()) == (("cat", "dog"), [0.5, 1.5, 2.5])
    with pytest.raises(UserError, match="the splits 'train'"):
        open_source(datasets.DatasetDict(train=data))
