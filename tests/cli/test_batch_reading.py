import pytest

from relume import InputError
from relume.cli.batch import reading
from relume.cli.batch.reading import InputFile

EXPECTED = [("a", "Hi, café; ok"), ("b", "one\ntwo")]


def read(tmp_path, name, content, **options):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(row.id, row.prompt if row.error is None else f"! {row.error}") for row in InputFile(path, **options)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", 'id,prompt\na,"Hi, café; ok"\nb,"one\ntwo"\n'),
        ("windows.CSV", '\ufeffID;Prompt\r\na;"Hi, café; ok"\r\n;\r\n\r\nb;"one\r\ntwo"'),
        (
            "titled.csv",
            'sep=,\nMy prompts,,\n\n"prompt", "id",\n"Hi, café; ok", a,\n"one\ntwo" ,b\n'.replace('" ,', '",'),
        ),
        ("tabs.tsv", 'id\tprompt\ra\tHi, café; ok\rb\t"one\ntwo"\r'),
        ("rows.jsonl", '\ufeff{"id": "a", "prompt": "Hi, café; ok"}\r\n\r\n{"prompt": "one\\ntwo", "id": "b", "x": 1}'),
    ],
)
def test_files_as_they_are_saved(tmp_path, name, content):
    assert read(tmp_path, name, content) == EXPECTED


def test_rows_without_ids_are_numbered(tmp_path):
    expected = [(1, "Hi, you; there"), (2, "a\u2028b")]
    assert read(tmp_path, "lines", "\ufeffHi, you; there \r\n \r\na\u2028b") == expected
    assert read(tmp_path, "one-column.csv", 'prompt\nHi, you; there\n"a\u2028b"\n') == expected
    assert read(tmp_path, "strings.jsonl", '"Hi, you; there"\n"a\u2028b"\n') == expected


def test_columns_and_encoding_can_be_named(tmp_path):
    content = "Nr;Frage\n007;Grüße\n".encode("cp1252")
    assert read(tmp_path, "x.txt", content, format="csv", column="frage", id_column="Nr", encoding="cp1252") == [
        ("007", "Grüße")
    ]


def test_a_bad_row_spoils_no_other(tmp_path):
    rows = read(tmp_path, "x.csv", 'id,prompt\na,Hi, you\nb,\nc,"Hi" there\nd,fine\n')
    assert [(key, text[:12]) for key, text in rows] == [
        *(("a", "! more cells"), ("b", "! the 'promp"), (3, "! a quote is"), ("d", "fine"))
    ]
    lines = ['{"prompt": ', "5", '{"id": 9}', '{"prompt": 5}', '{"id": [], "prompt": "x"}', "[" * 99999, '"fine"']
    rows = read(tmp_path, "x.jsonl", "\n".join(lines))
    assert [(key, text[0]) for key, text in rows] == [
        (1, "!"),
        (2, "!"),
        (9, "!"),
        (4, "!"),
        (5, "!"),
        (6, "!"),
        (7, "f"),
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.txt", "café".encode("cp1252"), "pass --encoding"),
        ("x.txt", "Hi".encode("utf-16-le"), "pass --encoding"),
        ("x.txt", "x" * 101, "line of over 100"),
        ("x.csv", "id,question\n1,Hi\n", "no column 'prompt'.*id,question"),
        ("x.csv", "prompt,Prompt\na,b\n", "several columns"),
        ("x.csv", 'id,prompt\n1,"Hi\n2,Ho\n', "line 2"),
        ("x.json", '[{"prompt": "Hi"}]', "one JSON document"),
    ],
)
def test_a_fault_of_the_whole_file_is_named(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(reading, "MAX_LINE", 100)
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content)


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16"])
def test_a_byte_order_mark_is_no_text_under_any_encoding(tmp_path, encoding, mark):
    content = f"{mark}id,prompt\na,Grüße\n".encode(encoding)
    assert read(tmp_path, "x.csv", content, encoding=encoding) == [("a", "Grüße")]
