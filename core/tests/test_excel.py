"""A workbook, as people keep one, gives the tasks of the same table in CSV."""

import datetime

import openpyxl
import pytest

import agl
from agl._training.datasets import load_tasks

TABLE = [["question", "answer"], ["2 + 2?", 4], ["Capital of Peru,\nplease?", "Lima"]]
TASKS = [{"question": question, "answer": str(answer)} for question, answer in TABLE[1:]]


@pytest.fixture
def save(tmp_path):
    def write(edit=lambda sheet: None, **sheets):
        book = openpyxl.Workbook()  # its first sheet stays empty
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            for row in rows:
                sheet.append(row)
        edit(sheet)
        book.save(path := tmp_path / "tasks.xlsx")
        return path

    return write


@pytest.mark.parametrize(
    "rows",
    [
        TABLE,
        [["Support tasks, March"], *TABLE],
        [["Support tasks"], ["Exported by Ana"], [], *TABLE],
        [[], [], TABLE[0], [], TABLE[1], [" ", None], TABLE[2], []],
        [[None, row[0], None, row[1]] for row in TABLE],
        [[None, *TABLE[0]], [0, *TABLE[1]], [1, *TABLE[2]]],
        [[" question ", "answer"], *TABLE[1:]],
    ],
    ids=["clean", "title", "titles", "empty rows", "empty columns", "pandas' index", "spaces"],
)
def test_the_layout_does_not_change_the_tasks(rows, save):
    assert load_tasks(save(data=rows)) == TASKS


def test_merged_cells(save):
    def merge(sheet):
        sheet.merge_cells("A1:B1")
        sheet.merge_cells("A3:A4")

    rows = [["Our tasks"], ["context", "question"], ["Peru", "Capital?"], [None, "Coin?"]]
    assert [task["context"] for task in load_tasks(save(merge, data=rows))] == ["Peru", "Peru"]


def test_one_of_several_sheets_must_be_named(save):
    path = save(train=TABLE[:2], val=[TABLE[0], TABLE[2]])
    with pytest.raises(agl.UsageError, match=r"several sheets \(train, val\).*xlsx#train"):
        load_tasks(path)
    with pytest.raises(agl.UsageError, match="did you mean 'val'"):
        load_tasks(f"{path}#Val")
    assert load_tasks(f"{path}#train") + load_tasks(f"{path}#val") == TASKS
    hidden = save(lambda sheet: setattr(sheet, "sheet_state", "hidden"), data=TABLE, lists=[["x"]])
    assert load_tasks(hidden) == TASKS


@pytest.mark.parametrize(
    ("value", "form", "text"),
    [
        (4.0, "0.00", "4"),
        (0.1 + 0.2, "General", "0.3"),
        (123456789012345, "General", "123456789012345"),
        (0.07, "0%", "7%"),
        (501, "00000", "00501"),
        (True, "General", "TRUE"),
        (datetime.datetime(2024, 2, 1), "dd/mm/yyyy", "2024-02-01"),
        (datetime.time(9, 30), "h:mm", "09:30:00"),
        ("a_x000D_\nb", "@", "a\nb"),
        (None, "General", ""),
    ],
)
def test_a_value_becomes_the_text_that_was_meant(value, form, text, save):
    rows = [TABLE[0], ["?", value]]
    path = save(lambda sheet: setattr(sheet["B2"], "number_format", form), data=rows)
    assert load_tasks(path)[0]["answer"] == text


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([*TABLE, ["1 / 0?", "#DIV/0!"]], "cell B4: holds the error #DIV/0!"),
        ([*TABLE, ["2 + 3?", "=2+3"]], "cell B4: its formula has no stored result"),
        ([*TABLE, ["?", "!", "a note"]], "row 4: field 3 has no name"),
        (TABLE[1:], "row 1: the first row must name the columns"),
        ([["a", "a"], ["b", "c"]], "two columns are named 'a'"),
        (TABLE[:1], "holds no tasks"),
        ([], "holds no tasks"),
    ],
)
def test_what_is_unclear_is_refused_with_its_place(rows, message, save):
    with pytest.raises(agl.UsageError, match=message):
        load_tasks(save(data=rows))


def test_another_kind_of_file_under_that_name_is_refused(tmp_path):
    (tmp_path / "tasks.xlsx").write_text("question,answer\n")
    with pytest.raises(agl.UsageError, match="not a workbook"):
        load_tasks(tmp_path / "tasks.xlsx")
