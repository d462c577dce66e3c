"""Files as people really save them give the same documents as a clean one."""

import bz2
import csv
import gzip
import io
import json
import lzma
from pathlib import Path

import datasets
import pyarrow
import pytest

from fp8train.data.notes import Notes
from fp8train.data.readers import data_file, decoding
from fp8train.errors import UsageError
from tests.data.helpers import pieces_of

TEXTS = ['Café, "naïve"; déjà vu', "two\nlines\tand a tab", "  indented | piped", "42"]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(separator=",", header=("id", "text")):
    out = io.StringIO()
    writer = csv.writer(out, delimiter=separator, lineterminator="\n")
    writer.writerows([header, *(list(row.values())[-len(header) :] for row in ROWS)])
    return out.getvalue()


def parquet():
    out = io.BytesIO()
    datasets.Dataset.from_list(ROWS).to_parquet(out)
    return out.getvalue()


@pytest.fixture(params=[32, 2**20], ids=["small chunks", "one chunk"])
def read(request, tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "CHUNK_BYTES", request.param)
    monkeypatch.setattr(data_file, "BATCH_CHARS", request.param)

    def read(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return documents(tmp_path / name, **options)

    return read


SAME = {
    "clean.jsonl": JSONL,
    "SHOUTED.JSONL": JSONL.replace('"text"', '" Text"'),
    "windows.jsonl.txt": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "lines.json": JSONL.rstrip(),
    "mixed.ndjson": JSONL.replace('"id": 1', '"id": {"a": [null]}').replace('"id": 2', '"x": "y"'),
    "array.json": json.dumps(ROWS),
    "pretty.json": json.dumps(ROWS, indent=2),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "columns.json": json.dumps({"id": [0, 1, 2, 3], "text": TEXTS}),
    "pandas.json": json.dumps({"text": dict(enumerate(TEXTS))}),
    "content.jsonl": JSONL.replace('"text"', '"content"'),
    "only prose.jsonl": JSONL.replace('"text"', '"story"'),
    "rows.jsonl.gz": gzip.compress(JSONL.encode()),
    "secretly gzipped.jsonl": gzip.compress(JSONL.encode()),
    "rows.jsonl.bz2": bz2.compress(JSONL.encode()),
    "rows.jsonl.xz": lzma.compress(JSONL.encode()),
    "rows.jsonl.zst": pyarrow.compress(JSONL.encode(), "zstd", asbytes=True),
    "rows.jsonl-00003-of-00010.gz": gzip.compress(JSONL.encode()),
    "rows.jsonl.part2": JSONL,
    "not really.jsonl.gz": JSONL,
    "objects.json": "".join(json.dumps(row, indent=1) + "\n" for row in ROWS),
    "two kinds.jsonl": JSONL.replace('"text": "4', '"content": "4'),
    "title is a name.csv": "Text\n" + table(),
    "clean.csv": table(),
    "semicolons.csv": "sep=;\n" + table(";"),
    "tabs.tsv": table("\t"),
    "pipes.csv": table("|"),
    "one column.csv": table(";", ["text"]),
    "titled.csv": "Export of 3 May,\n\n" + table(header=["ID", "TEXT "]) + ",\n\n",
    "only prose.csv": "Reviews\n" + table(header=["id", "review"]),
    "titled prose.csv": "Reviews, May\n\n" + table(header=["id", "review"]),
    "mac.csv": table().replace("\n", "\r"),
    "excel.csv": table().replace("\n", "\r\n").encode("cp1252"),
    "unicode.csv": table("\t").encode("utf-16"),
    "no mark.csv": table().encode("utf-16-be"),
    "wide.csv": table().encode("utf-32"),
    "rows [1].parquet": parquet(),
    "ROWS.Parquet.GZ": gzip.compress(parquet()),
}


@pytest.mark.parametrize("name", SAME)
def test_the_same_documents(read, name):
    assert read(name, SAME[name]) == TEXTS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_plain_text_is_one_document_with_its_line_breaks(read, encoding, ending):
    text = "A first line, all of it in ASCII.\n\nUn café, s\u2019il vous plaît.\n"
    assert read("a.txt", text.replace("\n", ending).encode(encoding)) == [text]


def test_quotes_in_an_unquoted_tsv_are_text(read):
    assert read("a.tsv", 'id\ttext\n1\t"Hi," she said\n2\t"open\n') == ['"Hi," she said', '"open']


@pytest.mark.parametrize("text", ["∀x∈ℝ→≠≤≥±§¶†‡" * 3, "cafÃ© â€™" * 9, "# coding: cp1252\né"])  # noqa: RUF001
def test_utf8_is_utf8_however_it_looks(read, text):
    assert read("a.txt", text) == [text]


def test_windows_1252_gets_a_notice_even_where_it_is_short(read):
    assert read("a.txt", "café".encode("cp1252"), notes=(notes := Notes())) == ["café"]
    assert "1 file as Windows-1252" in notes.lines()[0]
    assert read("a.txt", "Não há pão; só maçãs".encode("cp1252")) == ["Não há pão; só maçãs"]


def test_a_quotation_does_not_swallow_rows(read):
    assert read("a.tsv", 'id\ttext\n1\t"Come.\n2\tGo."\n') == ['"Come.', 'Go."']


def test_commas_in_every_row_do_not_hide_the_separator(read):
    rows = "".join(f"{n}\tSo, and so\t{n},5\n" for n in range(3))
    assert read("a.tsv", "id\treview\tscore\n" + rows) == ["So, and so"] * 3


def test_a_label_in_a_row_is_no_header(read):
    assert read("a.csv", "review,kind\nA fine old film,text\nNot for me,code\n") == [
        "A fine old film",
        "Not for me",
    ]


def test_a_format_settles_what_a_name_does_not_tell(read):
    assert read("part-00000", JSONL, notes=(notes := Notes())) == [JSONL]
    assert "data.format=jsonl" in notes.lines()[0]
    assert read("part-00000", JSONL, format="jsonl") == TEXTS
    assert read("part-00001", parquet(), format="parquet") == TEXTS
    assert read("a.jsonl", JSONL, format="text") == [JSONL]


def test_rows_with_no_text_are_counted(read):
    rows = '{"id": 1}\n{"text": null}\n{"text": NaN}\n{"text": " "}\n{"text": "a\\ud800"}\n'
    assert read("a.jsonl", rows, notes=(notes := Notes())) == ["a\ufffd"]
    assert [len(note["where"]) for note in notes.described()] == [4]


def test_options_settle_what_is_ambiguous(read):
    assert read("a.csv", "q,a\nwhy,so\n", text_field="A") == ["so"]
    assert read("a.txt", "Привет, мир".encode("cp1251"), encoding="cp1251") == ["Привет, мир"]


BAD = {
    "cut.jsonl": (JSONL + '{"text": "unfinished', "line 5: this record is not valid JSON"),
    "brace.jsonl": (JSONL.replace('tab"}', 'tab"'), "line 2: this record is not valid JSON"),
    "cut.json": (json.dumps(ROWS)[:-1], "never closed"),
    "deep.jsonl": ('{"text": "a"}\n' + '{"a":' * 100_000, "line 2: this record nests"),
    "list.jsonl": (JSONL + '\n{"text": ["a"]}', 'line 6: "text" should be text'),
    "two fields.jsonl": ('{"q": "why so", "a": "just so"}\n' * 2, 'Its fields are "q", "a"'),
    "labels.csv": ("id,label\n1,yes\n2,no\n", 'Its fields are "id", "label"'),
    "ragged.csv": (table() + "4,un,quoted\n", "line 7: this row is broken"),
    "open quote.csv": (table() + '4,"open\n5,next\n', "line 7: this row is broken"),
    "twice.csv": ("text,text\na,b\n", "two columns are named"),
    "no header.csv": ("1,Some words here.\n2,More of them.\n", "looks like data"),
    "russian.txt": ("Привет, мир".encode("cp1251"), "data.encoding"),
    "mac roman.txt": ("Un café très serré".encode("mac_roman"), "data.encoding"),
    "damaged.txt": ("é é\n".encode() * 20 + b"\xff\n", "line 21: these bytes are not valid"),
    "cut.txt.gz": (gzip.compress(JSONL.encode())[:-12], "cannot read"),
    "cut.parquet": (parquet()[:-20], "not valid Parquet"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_broken_or_ambiguous_file_is_named_with_the_cause(read, name):
    content, cause = BAD[name]
    with pytest.raises(UsageError) as raised:
        read(name, content)
    assert name in str(raised.value)
    assert cause in str(raised.value)


def documents(path, **options):
    return [piece.text for piece in pieces_of(path, **options)]


def test_folders_and_globs_read_data_in_order_and_name_all_else(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("data/more", "far"):
        Path(folder).mkdir(parents=True)
    for name in ("b.txt", "more/c.md", "README.md", ".DS_Store", "._b.txt", "../far/d.txt"):
        Path("data", name).write_text(name)
    Path("data/a.jsonl").write_text('{"text": "a"}')
    Path("data/logo.png").write_bytes(bytes(range(256)))
    for name, target in {"near": "../far", "loop": ".", "again": "more", "gone": "x"}.items():
        Path("data", name).symlink_to(target)
    assert documents("data", notes=(notes := Notes())) == [
        "a",
        "b.txt",
        "more/c.md",
        "../far/d.txt",
    ]
    assert notes.lines() == [
        "skipped 2 hidden or temporary files or folders: data/.DS_Store; data/._b.txt",
        "skipped 2 links to a folder that is read already: data/again; data/loop",
        "skipped 1 broken link, pipe or device: data/gone",
        "skipped 1 file about the data: data/README.md",
        "skipped 1 binary file: data/logo.png",
    ]
    assert documents("data/m*/*.md") == ["more/c.md"]


def test_a_folder_saved_by_datasets(tmp_path):
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path)
    assert documents(tmp_path) == TEXTS
