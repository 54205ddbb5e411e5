"""The annotation page, in Chromium."""

import pytest

import fastda
from fastda.analysis import estimate_accuracy, sample
from fastda.labelling import annotation_file

pytestmark = pytest.mark.slow


def save_labels(tab, path, classes):
    with tab.expect_download() as download:
        tab.click("#save")
    assert download.value.suggested_filename == path.name
    download.value.save_as(path)
    return [entry.label for entry in annotation_file.read_entries(path, classes, ())[0]]


def test_page_saves_labels_entered_by_click_and_keyboard(tab, run, tmp_path):
    model, path = fastda.load(run), tmp_path / "ask.csv"
    tab.goto(sample(model, out=path, count=5).page.as_uri())
    assert tab.locator("#classes button").all_inner_texts() == [*model.classes, "none (no class fits)"]
    assert tab.evaluate("document.images.length == 5 && [...document.images].every(i => i.naturalWidth)")
    assert tab.evaluate("document.documentElement.scrollWidth") <= 420

    tab.locator("#classes button").nth(0).click()
    tab.keyboard.type("<SCR\nno\n")
    tab.keyboard.type("?\n")  # no class matches
    for key in ("Backspace", "ArrowRight"):
        tab.keyboard.press(key)
    tab.locator("#classes button").nth(1).click()
    tab.locator("#classes button").nth(2).click()  # past the last figure
    assert tab.inner_text("#progress") == "4 of 5 labelled, not saved"
    script_label = model.classes.index("<script>")
    assert save_labels(tab, path, model.classes) == [0, script_label, -1, None, 1]

    tab.goto(sample(model, out=path, count=1).page.as_uri())  # shows the skipped row and a new one
    tab.locator("#classes button").nth(2).click()
    tab.locator("#classes button").nth(2).click()
    tab.locator("figure").nth(1).click()
    tab.keyboard.press("Delete")
    assert save_labels(tab, path, model.classes) == [0, script_label, -1, 2, 1, None]
    assert estimate_accuracy(model, labels=path).labelled == 5
