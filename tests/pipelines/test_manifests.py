"""Manifest parsing: supported layouts, and the errors for invalid ones."""

import csv
import io
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastda.errors import UserError
from fastda.pipelines.datasets.manifests import parse_manifest
from fastda.pipelines.task import get_absolute_name, open_labelled, open_task, open_unlabelled
from tests.pipelines.files import list_label_names, write_images

FILES = [f"i/{i}.png" for i in range(4)]
LABELS = ["cat", "dog", "cat", "dog"]


@pytest.fixture(autouse=True)
def _write_images(tmp_path, monkeypatch):
    monkeypatch.chdir(write_images(tmp_path, *FILES, *(f"m/{i}.png" for i in range(4))))


def write_manifest(header, row, name="s.csv", labels=LABELS):
    with open(name, "w", encoding="utf-8", newline="") as file:
        file.write(header + "\n" * bool(header))
        file.writelines(row.format(i=i, label=label, bit=i % 2) + "\n" for i, label in enumerate(labels))
    return name


def list_relative_paths(images):
    return [os.path.relpath(images.get_path(i)) for i in range(len(images))]


@pytest.mark.parametrize(
    ("header", "row", "options"),
    [
        ("image_id,breed", "i/{i}.png,{label}", ""),
        ("id,diagnosis", "i/{i},{label}", ""),
        ("Bild;Klasse", "i/{i}.png;{label}", ""),
        ("Klasse;Bild", "{label};i/{i}.png", ""),
        ("Bild;Klasse", "i/{i};{label}", ""),
        ("Survey 2024\n\nid_code\tspecies", "i/{i}\t{label}", ""),
        ("", "i/{i},{label}", ""),
        ("", "{label},i/{i}.png", ""),
        ("", "{i},i/{i}.png,{label}", ""),
        ("", "i/{i}.png\t\t{label}", ""),
        ("", "i/{i}.png,{label},seen twice", ""),
        ("", 'i/{i}.png "{label}"', ""),
        ("Pets of 2024,\n", "i/{i}.png,{label}", ""),
        ("File Name Label", "i/{i}.png {label}", ""),
        ('"Image\nfile",label', "i/{i}.png,{label}", ""),
        ("# path,label", "i/{i}.png,{label}", ""),
        ("# pets, with a file name and a label", "i/{i}.png {label}", ""),
        ("label path", "{label} i/{i}.png", ""),
        ("path label camera", "i/{i}.png {label} 3", ""),
        (",id,file,width,breed", "{i},1{i},i/{i}.png,48,{label}", ""),
        ("mask_path,image_file,label", "m/{i}.png,i/{i}.png,{label}", ""),
        ("mask,image_id,label", "m/{i}.png,i/{i},{label}", ""),
        ("image,target,class", "i/{i}.png,m/{i}.png,{label}", ""),
        ("filename,location,label", "{i}.png,i/{i}.png,{label}", ""),
        ("id,url,label", "i/{i},https://example.org/{i}.jpg,{label}", ""),
        ("path,class_id,class_name", "i/{i}.png,{bit},{label}", ""),
        ("path,label,note", 'i/{i}.png,{label},"two\n# lines, ""quoted"""', ""),
        ("path,label,note", 'i/{i}.png,{label},5" wide', ""),
        ("path,label", 'i/{i}.png,="{label}"\npath,label', ""),
        ("left,right,label", "m/{i}.png,i/{i}.png,{label}", "::path=right"),
        ("id,sex,Dog Breed", "{i},f,{label}", "::root=i::label=dog breed"),
        ("", "i/{i}.png,3,4,{label}", "::label=4"),
    ],
)
def test_manifest_layout_is_inferred(header, row, options):
    source = open_task(write_manifest(header, row) + options, "m", None, "nowhere").source
    assert (list_relative_paths(source), list_label_names(source)) == (FILES, LABELS)


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ("path,label,note", 'i/{i}.png,{label},"big', "line 2: a quote"),
        ("id,label,note", 'i/{i},{label},"big', "line 2: a quote"),
        ('path,label,note\ni/0.png,cat,ok\ni/1.png,dog,"big', "", "line 3: a quote"),
        ("path,label", "i/{i}.png,{label}, tabby", "line 2: more than 2 cells"),
        ("", "i/{i}.png {bit} {i}", "line 1: '0 0' follows the path"),
        ("", "i/{i}.png,{bit},1,0", r"which column contains the labels \(2, 3, 4\)"),
        ("", "i/{i}.png,m/{i}.png", "which column contains the labels"),
        ("", "{i},i/{i}.png", "which column contains the labels"),
        ("", "{bit} i/{i}.png", "put the path first"),
        ("left,right,label", "m/{i}.png,i/{i}.png,{label}", "s.csv::path=left"),
        ("image,sex,breed", "i/{i}.png,f,{label}", r"\('sex', 'breed'\); set ::label=, as in s.csv::label=sex"),
        ("image,class,category", "i/{i}.png,{label},pet", "which column contains the labels"),
        ("image,label,label", "i/{i}.png,{label},pet", "s.csv::label=2"),
        ("image,score", "i/{i}.png,0.{i}5", "which column contains the labels"),
        ("image,taken", "i/{i}.png,2024-01-0{bit}", "which column contains the labels"),
        ("image,label\ni/0.png,1.000", "i/{i}.png,{bit}", "may be 1 or 1000"),
        ("image,width", "i/{i}.png,4{bit}", "no column of labels"),
        ("image,label", "i/{i}.png,-{bit}", r"line 3: no label \('-1' means none\).*0 and 1"),
        ("id,label", "{i},{label}", "lists 0, which is not under .*any image extension.*s.csv::root=DIRECTORY"),
        ("url,label", "https://example.org/{i}.png,{label}", "download the images"),
    ],
)
def test_invalid_manifest_raises_descriptive_error(header, row, message):
    with pytest.raises(UserError, match=message):
        open_task(write_manifest(header, row), "m", None, "nowhere")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("s.csv::lable=x", "did you mean 'label'"),
        ("s.csv::label=x", "no column 'x'; it has 'path', 'label'"),
        ("s.csv::root=x", "no directory 'x'"),
        ("s.csv::i", "::NAME=VALUE"),
        ("i::level=0", "from 1"),
        ("s.xlsx", "workbook"),
        ("windows.csv", "CSV UTF-8"),
    ],
)
def test_invalid_options_and_file_types_are_rejected(tmp_path, data, message):
    for name in ("s.csv", "s.xlsx"):
        write_manifest("path,label", "i/{i}.png,{label}", name)
    (tmp_path / "windows.csv").write_bytes("i/0.png,thé\n".encode("cp1252"))
    with pytest.raises(UserError, match=message):
        open_task(data, "m", None, "nowhere")


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["00123", "04500", "123", "04500"], ("00123", "04500")),
        (["1.0", "10.0", "1", "1e+01"], ("1", "10")),
        (["1.0", "1.10", "1.0", "1.1"], ("1.0", "1.1", "1.10")),
        (["'-ve", "'+ve", "-ve", "+ve"], ("+ve", "-ve")),
    ],
)
def test_label_spelling_is_preserved(labels, classes):
    assert open_task(write_manifest("path,label", "i/{i}.png,{label}", labels=labels), "m", None, "").classes == classes


def test_target_label_column_requires_known_or_source_heading():
    source = write_manifest("id,grade", "i/{i},{bit}")
    assert open_task(source, write_manifest("id,camera", "m/{i},{bit}", "t.csv"), None, "").test is None
    task = open_task(source, write_manifest("id,camera,grade", "m/{i},0,{bit}", "t.csv"), None, "")
    assert task.test.labels.tolist() == [0, 1, 0, 1]
    assert open_labelled(get_absolute_name(task.test), "", task.classes).labels.tolist() == [0, 1, 0, 1]
    assert open_task(source, "t.csv::label=", None, "").test is None


def test_first_record_is_not_parsed_as_header(tmp_path):
    ids = ["ant", "bee", "cow", "dog2", "eel"]
    for skipped in range(3):
        (tmp_path / "ids.csv").write_text("".join(f"{name},{'xy'[i % 2]}\n" for i, name in enumerate(ids[skipped:])))
        assert list(parse_manifest(tmp_path / "ids.csv", "list").images.iterate_names()) == ids[skipped:]


def test_id_matching_two_files_is_rejected(tmp_path):
    write_images(tmp_path, "i/2.jpg")
    with pytest.raises(UserError, match=r"i/2\.jpg or i/2\.png"):
        open_unlabelled(write_manifest("id", "i/{i}"), "")


def test_manifests_resolving_to_same_files_are_rejected(tmp_path, monkeypatch):
    source, target = write_manifest("image,label", "{i}.png,{label}"), write_manifest("image", "{i}.png", "t.csv")
    with pytest.raises(UserError, match=r"same files in i; .*t\.csv::root=DIRECTORY"):
        open_task(source, target, None, "i")
    task = open_task(source, f"{target}::root=m", None, "i")
    assert (list_relative_paths(task.source)[0], list_relative_paths(task.target)[0]) == ("i/0.png", "m/0.png")

    absolute_name = get_absolute_name(task.target)
    (tmp_path / "m").rename(tmp_path / "t_images")
    assert list_relative_paths(open_task(source, target, None, "i").target)[0] == "t_images/0.png"
    (tmp_path / "t_images").rename(tmp_path / "m")
    monkeypatch.chdir("i")
    assert open_unlabelled(absolute_name, "").get_path(0) == str(tmp_path / "m/0.png")


label_strategy = st.text("ab1 ,;|'\"é猫", max_size=6).map(lambda text: f"n{text}z")
note_strategy = st.builds(str.__add__, st.sampled_from(["", "# "]), st.text('ab ,;"\n#', max_size=8))


@given(
    st.lists(st.tuples(label_strategy, note_strategy), min_size=1, max_size=5),
    st.permutations(range(3)),
    st.sampled_from(",;\t"),
)
def test_csv_writer_output_round_trips(tmp_path, entries, order, delimiter):
    rows = [("file", "label", "note"), *((f"{i}.jpg", label, note) for i, (label, note) in enumerate(entries))]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([row[i] for i in order] for row in rows)
    (tmp_path / "any.csv").write_bytes(text.getvalue().encode())
    images = parse_manifest(tmp_path / "any.csv", "list")
    assert list(zip(images.images.iterate_names(), list_label_names(images), strict=True)) == [
        row[:2] for row in rows[1:]
    ]


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("note,path,label", "# seen {i},i/{i}.png,{label}"),
        ("note,path,label\n# exported by hand, May 2024, unchecked", "# {i},i/{i}.png,{label}"),
        ("note\tpath\tlabel", "#\ti/{i}.png\t{label}"),
        ("note;id;label", "#blurred;i/{i};{label}"),
        ("note,label,remark,path", '# {i},{label},"two\nlines",i/{i}.png'),
        ("", "# {i},i/{i}.png,{label}"),
        ("# number,path,label", "{i},i/{i}.png,{label}\n# number,path,label"),
        ("path,label\n# i/0.png,fox", "i/{i}.png,{label}"),
    ],
)
def test_leading_hash_distinguishes_records_from_comments(header, row):
    source = open_task(write_manifest(header, row), "m", None, "nowhere").source
    assert (list_relative_paths(source), list_label_names(source)) == (FILES, LABELS)


def test_filename_with_comment_marker_is_read_if_it_exists(tmp_path):
    write_images(tmp_path, "# 1.png", "# 3.png")
    dataset = open_unlabelled(write_manifest("path,label\ni/0.png,cat", "# {i}.png,{label}"), "")
    assert list_relative_paths(dataset) == ["i/0.png", "# 1.png", "# 3.png"]


def test_label_with_comment_marker_must_be_quoted():
    with pytest.raises(UserError, match="line 2: '# cat' may be a label or the start of a comment"):
        open_task(write_manifest("label,path", "# {label},i/{i}.png"), "m", None, "")
    assert open_task(write_manifest("label,path", '"# {label}",i/{i}.png'), "m", None, "").classes == ("# cat", "# dog")
