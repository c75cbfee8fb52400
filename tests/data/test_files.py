# ruff: noqa: RUF001
import bz2
import csv
import datetime
import gzip
import io
import json
import logging
import lzma

import datasets
import numpy as np
import openpyxl
import pandas
import pyarrow
import pytest
import xlsxwriter

from rlcore import UsageError
from rlcore.data.cells import typed_answer
from rlcore.data.datasets import read_datasets
from rlcore.rewards.scorers import exact

ROWS = [{"question": "Is “a, b”\nnaïve?", "answer": "007"}, {"question": "2 + 2?", "answer": "4"}]
WESTERN = [
    *("café", "é", "À", "Who wrote “Hamlet”?", "It’s 5 °C", "Größe?", "¿Qué hora es?", "São Paulo", "£5 or €6?"),
    *("Où est l’hôtel ?", "2 × 3 ÷ 4", "½ + ¼", "Wait…", "1990–1995", "Zoë’s résumé", "Æbleskiver på Ærø", "5 µm"),
    *("Hyvää päivää", "x² ± y³", "Acme™ © 2020", "œuvre", "Škoda", "‘é’", "Ação e informações", "«\xa0été\xa0»"),
    *("Þórður á íþróttahús", "Müller—Straße", "ÉTÉ À PARIS", "5\xa0€", "• one • two", "1º, 2ª", "„Fuß“", "“Olá…”"),
]
OTHER_SCRIPTS = {
    "cp1251": "Сколько будет два плюс два?",
    "cp1253": "Ποια είναι η πρωτεύουσα;",
    "cp1256": "ما هي عاصمة فرنسا؟",
    "cp932": "日本の首都はどこですか",
    "gbk": "法国的首都是哪里",
    "cp949": "한국의 수도는 어디입니까?",
}
COMPRESS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
}


def read(spec, split="train"):
    return [row for dataset in read_datasets(spec, split) for row in dataset.rows]


def as_csv(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


def as_jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def contents(rows, suffix):
    if suffix == ".parquet":
        return pandas.DataFrame(rows).to_parquet()
    if suffix == ".xlsx":
        pandas.DataFrame(rows).to_excel(file := io.BytesIO())
        return file.getvalue()
    texts = {".jsonl": as_jsonl(rows), ".json": json.dumps(rows, indent=1), ".csv": as_csv(rows)}
    return (texts | {".tsv": as_csv(rows, delimiter="\t")})[suffix].encode()


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def write_named(folder, *names):
    """Each file gets one row, which holds its name."""
    for name in names:
        write(folder / name, contents([{"question": name}], "." + name.rpartition(".")[2]))


def names(spec, split="train"):
    return [row["question"] for row in read(spec, split)]


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".tsv", ".parquet", ".xlsx"])
def test_every_format_and_compression_gives_the_same_rows(tmp_path, suffix):
    for ending, compress in COMPRESS.items():
        assert read(write(tmp_path / f"a [1]{suffix}{ending}", compress(contents(ROWS, suffix)))) == ROWS


@pytest.mark.parametrize("ending", [".gz", ".bz2", ".xz", ".zst"])
def test_joined_archives_are_read_whole_and_a_cut_one_is_refused(tmp_path, ending):
    data = COMPRESS[ending](contents(ROWS, ".jsonl"))
    assert read(write(tmp_path / f"A.JSONL{ending.upper()}", data + data)) == ROWS + ROWS
    for broken in (data + data[:-9], contents(ROWS, ".jsonl")):
        with pytest.raises(UsageError, match=rf"a.jsonl{ending} cannot be read: .* compress it again"):
            read(write(tmp_path / f"a.jsonl{ending}", broken))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_short_western_files_give_the_clean_rows(tmp_path, encoding):
    for text in WESTERN:
        for rows in ([{"question": text}], [{"question": "Why?"}] * 500 + [{"question": text}]):
            assert read(write(tmp_path / "a.csv", as_csv(rows).encode(encoding))) == rows
            assert read(write(tmp_path / "a.jsonl", as_jsonl(rows).encode(encoding))) == rows


def test_valid_utf8_is_utf8_whatever_it_looks_like(tmp_path):
    for text in [*OTHER_SCRIPTS.values(), "😀→≤∑", "Ã© â€™", "\x1b[0m\x07", "charset=windows-1252 é", "+/v8 é"]:
        rows = [{text: text + "!"}]
        assert read(write(tmp_path / "a.csv", as_csv(rows, quoting=csv.QUOTE_ALL).encode())) == rows


def test_other_code_pages_and_mixed_encodings_are_refused(tmp_path):
    files = [f"question\n{text}\n".encode(encoding) for encoding, text in OTHER_SCRIPTS.items()]
    files += [f"question\n{text}\n".encode() + "café\n".encode("cp1252") for text in WESTERN]
    files.append("question\nWhy?\n".encode("utf-16-le"))
    for data in files:
        with pytest.raises(UsageError, match=r"a\.csv .* Save it as UTF-8"):
            read(write(tmp_path / "a.csv", data))


def test_space_after_a_separator_is_dropped_only_where_it_was_typed(tmp_path):
    rows = [{"prompt": 'Say, "the sky is"', "completion": " blue"}]
    assert read(write(tmp_path / "a.csv", as_csv(rows).encode())) == rows
    for text in (b"prompt, completion\nSky, blue", b'prompt,completion\nSky, "blue"'):
        assert read(write(tmp_path / "a.csv", text)) == [{"prompt": "Sky", "completion": "blue"}]


def test_invalid_json_is_quoted(tmp_path):
    with pytest.raises(UsageError, match=r"line 2 is not valid JSON .* near '// more'"):
        read(write(tmp_path / "a.jsonl", b'{"question": "Why?"}\n// more'))


def workbook(path, *cells, more=lambda book, sheet: None):
    """A sheet with an answer for each cell, which is a value, or a value and its number format."""
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet("Rows")
        sheet.write_row(1, 1, ["question", "answer"])
        for index, cell in enumerate(cells):
            value, shown_as = cell if isinstance(cell, tuple) else (cell, "General")
            sheet.write(2 + 2 * index, 1, "Q")  # with empty rows between
            sheet.write(2 + 2 * index, 2, value, book.add_format({"num_format": shown_as}))
        book.add_worksheet("Empty")
        more(book, sheet)
    return path


def test_workbook_cells_are_the_text_that_was_typed(tmp_path):
    cells = [
        *[(42, "42"), (42.0, "42"), (0.1 + 0.7, "0.8"), (-2.5, "-2.5"), (123456789012345, "123456789012345")],
        *[("007", "007"), ((7, "000"), "007"), ((0.07, "0%"), "7%"), ((1250, "#,##0"), "1250"), (True, "True")],
        ((datetime.date(2024, 2, 1), "dd/mm/yyyy"), "2024-02-01"),
        ((datetime.datetime(2024, 2, 1, 9, 30), "m/d/yy h:mm"), "2024-02-01 09:30:00"),
        *[("a\r\nb", "a\nb"), (None, None)],
    ]
    (dataset,) = read_datasets(workbook(tmp_path / "a.xlsx", *(cell for cell, _ in cells)), "train")
    assert dataset.rows == [{"question": "Q", "answer": text} for _, text in cells]
    assert dataset.origins[1] == f"{tmp_path}/a.xlsx, row 5"


def test_formula_gives_its_stored_result(tmp_path):
    path = workbook(tmp_path / "a.xlsx", 0, more=lambda book, sheet: sheet.write_formula("B3", "=6*7", None, 42))
    assert read(path) == [{"question": "42", "answer": "0"}]


@pytest.mark.parametrize(
    ("cell", "more", "cause"),
    [
        ("=1+1", lambda book, sheet: None, "cell C3 is a formula with no stored result"),
        (1, lambda book, sheet: sheet.write_formula("C3", "=1/0", None, "#DIV/0!"), "cell C3 holds the error #DIV/0!"),
        ((datetime.date(2024, 1, 2), "d-mmm"), lambda book, sheet: None, "cell C3 is a time or part of a date"),
        ((datetime.time(3, 4), "h:mm"), lambda book, sheet: None, "cell C3 is a time or part of a date"),
        (12345678901234567890, lambda book, sheet: None, "cell C3 is a number of more than 15 digits"),
        (1, lambda book, sheet: book.add_worksheet("Test").write("A1", "x"), "several sheets: 'Rows', 'Test'"),
        (1, lambda book, sheet: sheet.merge_range("C4:C5", "x"), "merged cells C4:C5"),
        (1, lambda book, sheet: sheet.write("B1", "My data"), "row 2 has a value in column 3.* title"),
    ],
)
def test_doubtful_workbook_is_refused_with_the_cause(tmp_path, cell, more, cause):
    with pytest.raises(UsageError, match=cause):
        read(workbook(tmp_path / "a.xlsx", cell, more=more))


def test_formula_that_openpyxl_wrote_and_a_file_that_is_no_workbook_are_refused(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["question"])
    book.active.append(["=1+1"])
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(UsageError, match="cell A2 is a formula with no stored result"):
        read(tmp_path / "a.xlsx")
    with pytest.raises(UsageError, match=r"not a readable \.xlsx file"):
        read(write(tmp_path / "a.xlsx", b"question\nWhy?"))


@pytest.mark.parametrize("pattern", ["", "*", "**", "**/*"])
def test_folder_is_read_with_its_compressed_files_and_subfolders(tmp_path, caplog, pattern):
    rows = [{"question": str(number)} for number in range(8)]
    write(tmp_path / "a.jsonl", contents(rows[:3], ".jsonl"))
    write(tmp_path / "b.jsonl.gz", gzip.compress(contents(rows[3:6], ".jsonl")))
    write(tmp_path / "sub/c.jsonl", contents(rows[6:], ".jsonl"))
    for name in ("README.md", "LICENSE", ".DS_Store", ".git/a.json", "~$a.xlsx", "images/1.PNG", "dataset_info.json"):
        write(tmp_path / name, b"no rows")
    assert read(tmp_path / pattern) == rows
    assert not caplog.records


@pytest.mark.parametrize("pattern", ["", "*"])
def test_no_file_of_a_folder_is_passed_over_silently(tmp_path, caplog, pattern):
    write_named(tmp_path, "a.jsonl", "license_qa/b.jsonl")
    (tmp_path / "license_qa/loop").symlink_to(tmp_path / "license_qa")
    write(tmp_path / "sub/notes.txt", b"?")
    write(tmp_path / "empty.jsonl", b"")
    with caplog.at_level(logging.WARNING, "rlcore"):
        assert names(tmp_path / pattern) == ["a.jsonl", "license_qa/b.jsonl"]
    assert "sub/notes.txt" in caplog.text
    assert "empty.jsonl holds no rows" in caplog.text
    (tmp_path / "gone.jsonl").symlink_to(tmp_path / "nowhere")
    with pytest.raises(UsageError, match=r"gone\.jsonl cannot be read"):
        read(tmp_path / pattern)
    write(tmp_path / "sub/more.zip", b"?")
    with pytest.raises(UsageError, match=r"more\.zip, whose format cannot be read"):
        read(tmp_path / pattern)


@pytest.mark.parametrize(
    ("trained", "held_out"),
    [
        ("train-00000-of-00001.parquet", "test-00000-of-00001.parquet"),
        ("train.jsonl", "dev.jsonl"),
        ("train/a.jsonl", "dev/a.jsonl"),
        ("gsm_train/x/a.jsonl", "gsm_eval/x/a.jsonl"),
        ("unit_test_train.csv", "unit_test_val2.csv"),
        ("TrainSet.json", "TestSet.json"),
        ("rows.jsonl", "Validation.jsonl"),
        ("rows.jsonl", "test/a.jsonl"),
    ],
)
def test_files_that_span_splits_are_not_trained_on(tmp_path, trained, held_out):
    write_named(tmp_path, trained, held_out)
    listed = [tmp_path / trained, tmp_path / held_out]
    for spec in (tmp_path, tmp_path / "**/*.*", listed, [{"path": path, "weight": 1} for path in listed]):
        with pytest.raises(UsageError, match=r"data\.train_files spans several splits") as refusal:
            read(spec)
        assert all(str(path) in str(refusal.value) for path in listed)
    assert names(tmp_path / held_out) == [held_out]
    assert names(listed, "val") == [trained, held_out]


def test_words_that_only_resemble_a_split_or_lie_above_the_data_name_none(tmp_path):
    files = ["contest.jsonl", "devices.jsonl", "latest.jsonl", "medieval/interval.jsonl", "train.jsonl"]
    write_named(tmp_path / "test/data", *files)
    write_named(tmp_path / "test_run_0", "a.jsonl")
    write_named(tmp_path / "other/dev/work", "test-0.jsonl", "test-1.jsonl", "b.jsonl")
    assert names(tmp_path / "test/data") == files
    assert names([tmp_path / "test_run_0/a.jsonl", tmp_path / "other/dev/work/b.jsonl"]) == ["a.jsonl", "b.jsonl"]
    assert names(tmp_path / "other/dev/work/test-*") == ["test-0.jsonl", "test-1.jsonl"]


def test_validation_refuses_a_folder_of_several_splits(tmp_path):
    write_named(tmp_path, "train.jsonl", "dev.jsonl")
    with pytest.raises(UsageError, match=r"data\.val_files spans several splits"):
        read(tmp_path, "val")


def test_copy_of_a_hub_data_set_gives_the_split_that_its_card_names(tmp_path):
    write_named(tmp_path, "data/train-0.parquet", "data/test-0.parquet")
    files = [{"split": split, "path": f"data/{split}-*"} for split in ("train", "test")]
    card = json.dumps([{"config_name": "default", "data_files": files}])
    (tmp_path / "README.md").write_text(f"---\nconfigs: {card}\n---")
    assert names(tmp_path) == ["data/train-0.parquet"]
    assert names(tmp_path, "val") == ["data/test-0.parquet"]


@pytest.mark.parametrize("column", ["question", "instruction", "conversations", "text", "chosen"])
def test_row_may_have_a_column_named_path(column):
    rows = [{"path": "src/a.py", column: "x"}]
    assert read(rows) == rows


def test_streamed_data_set_gives_its_rows():
    assert read(datasets.Dataset.from_list(ROWS).to_iterable_dataset()) == ROWS


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx"])
def test_answers_that_pandas_wrote_as_text_score_as_from_json(tmp_path, suffix):
    columns = {
        "lists": ([["Paris", "paris"], np.array(["l'eau", "water"]), ["a, b"]], ["paris", "l'eau", "a, b"]),
        "numbers": ([42, -7, None], ["42", "-7"]),
    }
    for answers, replies in columns.values():
        frame = pandas.DataFrame({"question": "Q", "answer": answers})
        frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
        if suffix == ".xlsx":
            frame.to_excel(tmp_path / "b.xlsx")
        else:
            frame.to_csv(tmp_path / f"b{suffix}", sep="\t" if suffix == ".tsv" else ",")
        (dataset,) = read_datasets(tmp_path, "train")
        assert [dataset.has_text_cells(origin) for origin in dataset.origins] == [False] * 3 + [True] * 3
        for reply, stored, cell in zip(replies, dataset.rows, dataset.rows[3:], strict=False):
            assert exact(reply, typed_answer(cell["answer"])) == exact(reply, stored["answer"]) == 1


def test_only_unambiguous_answers_change_their_type():
    lists = {'["a", "\\ud83d\\ude00"]': ["a", "😀"], "['a' 'b'\n 'c']": ["a", "b", "c"], r"['\\pi']": [r"\pi"]}
    assert {text: typed_answer(text) for text in lists} == lists
    assert [repr(typed_answer(text)) for text in ("42.0", "0.0", "-3.0")] == ["42", "0", "-3"]
    kept = ["007", "007.0", "1.10", "42", "42.00", "[1, 2]", "(1,2)", "[]", "['a', 1]", "[a, b]", "['a' ... 'z']"]
    kept += ["['a', 'b' 'c']", "['a'] or ['b']", r"['\pi']", "'a'", "12345678901234567.0", None, 1.0, ["a"]]
    assert [typed_answer(value) for value in kept] == kept
