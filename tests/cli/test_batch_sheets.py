"""`--csv` and `--template`."""

import csv
import io
import json
import os
import zipfile

import pytest

import relume
from relume import ConfigError
from relume.cli.batch import sheet
from relume.cli.batch.cells import as_cell
from relume.cli.batch.prompt_template import PromptTemplate
from relume.cli.batch.reading import InputFile

ADDED = ["answer", "finish_reason", "error"]


@pytest.fixture
def batch(relume_command, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(content, *options, name="in.csv", output="out.jsonl", limit=2):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        short = "--max-new-tokens", limit, "--threads", 1
        done = relume_command("batch", tiny_llama, name, "-o", output, *short, *options)
        lines = (tmp_path / output).read_bytes().splitlines() if (tmp_path / output).exists() else []
        done.records = [json.loads(line) for line in lines]
        return done

    return run


def table(path, delimiter=","):
    return list(csv.reader(io.StringIO(path.read_bytes().decode("utf-8-sig"), newline=""), delimiter=delimiter))


def constant(**values):
    """A schema with one possible answer."""
    properties = {name: {"const": value} for name, value in values.items()}
    schema = {"type": "object", "properties": properties, "required": list(values), "additionalProperties": False}
    return "--json-schema", json.dumps(schema)


@pytest.mark.parametrize(
    ("delimiter", "encoding", "number"), [(",", "utf-8-sig", "-4.5"), (";", "cp1252", "-4,5")], ids=["comma", "German"]
)
def test_the_sheet_has_the_inputs_columns_and_then_ours(batch, tmp_path, delimiter, encoding, number):
    content = 'My title\r\nNr|Prompt||Nr|Error|=1+1\r\n007|"Grüße,\r\n""du"";"|-3|@x|none\r\n\r\n8||+1\r\n'
    options = *constant(Nr=-4.5, error="=A1", tags=["é"]), "--csv", "out.csv", "--encoding", encoding
    done = batch(content.replace("|", delimiter).encode(encoding), *options, limit=200)
    assert done.status == 0 and (tmp_path / "out.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    ours = ["answer", "answer.Nr", "answer.error", "tags", "finish_reason", "error_2"]
    answered = [done.records[0]["text"], number, "'=A1", '["é"]', "stop", ""]
    assert table(tmp_path / "out.csv", delimiter) == [
        ["Nr", "Prompt", "", "Nr", "Error", "'=1+1", *ours],
        ["007", 'Grüße,\n"du";', "-3", "'@x", "none", "", *answered],
        ["8", "", "'+1", "", "", "", "", "", "", "", "", "the 'prompt' cell is empty"],
    ]


def test_lines_and_json_lines_make_sheets_too(batch, tmp_path):
    batch("Hi\n\n=Ho\n", "--csv", "out.tsv", name="in.txt")
    rows = table(tmp_path / "out.tsv", "\t")
    assert rows[0] == ["prompt", *ADDED] and [row[0] for row in rows[1:]] == ["Hi", "'=Ho"]
    content = '{"prompt": "Hi", "n": 1}\n{"more": {"a": true}, "prompt": "Ho"}\n{oops\n'
    batch(content, "--csv", "out.csv", name="in.jsonl", output="2.jsonl")
    assert [row[:3] for row in table(tmp_path / "out.csv")] == [
        *(["prompt", "n", "more"], ["Hi", "1", ""], ["Ho", "", '{"a": true}'], ["{oops", "", ""])
    ]


def test_a_malformed_row_keeps_its_text_and_moves_no_column(batch, tmp_path):
    batch('id,prompt\na,Hi, you\nb,"Hi" there\nc,fine\n', "--csv", "out.csv")
    rows = table(tmp_path / "out.csv")[1:]
    assert [(*row[:2], row[4][:10]) for row in rows] == [
        *(("a", "Hi,you", "more cells"), ("b", "Hi there", "a quote is"), ("c", "fine", ""))
    ]


def test_formulas_become_text_and_numbers_stay():
    for text in ("=1+1", "+1", "-1+1", "@SUM(A1)", "-A1", "- a list", " =1", "\t1", "\r1", "\uff1d1", "-1e", "-1-1"):
        assert as_cell(text, ",") == f"'{text}"
    for text in ("-1", "-0.5", "-,5", "-1.234,56", "-1,234.56", "-1e-9", "-12%", "a=b", "4.5", ""):
        assert as_cell(text, ";") == text


@pytest.mark.parametrize(("written", "opened"), [(",", ";"), (";", ",")])
def test_a_sheet_that_is_opened_with_the_other_delimiter_has_no_formula(batch, tmp_path, written, opened):
    pieces = "=1+1", " =A1", '"=A1', "+SUM(A1)", "-1+cmd|x!A0", "@SUM(A1)"
    review = "Fine" + "".join(split + piece for piece in pieces for split in (opened, "\n"))
    csv.writer(content := io.StringIO(), delimiter=written).writerows([["prompt", "review"], ["Hi", review]])
    batch(content.getvalue(), "--csv", "out.csv")
    cells = [cell.strip(' "') for row in table(tmp_path / "out.csv", opened) for cell in row]
    assert len(cells) > 2 * len(pieces) and not [cell for cell in cells if cell.startswith(tuple("=+-@"))]
    assert table(tmp_path / "out.csv", written)[1][1].replace("'", "") == review


def test_lists_and_signs_inside_a_cell_stay_as_they_are():
    for text in ("Pros:\n- cheap (mostly)\n+ quiet\n@home", "cold; -5 degrees", "f(a,-g(b)), =x", "f(x); -1"):
        assert as_cell(text, ",") == text


def test_a_cell_too_long_for_excel_is_cut_with_a_warning(batch, tmp_path):
    fits, too_long = "x" * 32_767, "\U0001f600" * 16_384  # Excel counts such a character twice
    done = batch(f"prompt,notes\nHi,{fits}\nHo,{too_long}\n", "--csv", "out.csv")
    _, first, second = table(tmp_path / "out.csv")
    assert first[1] == fits and "in row 2 of out.csv, cells are cut" in done.err
    assert second[1].endswith("\U0001f600 [cut to fit Excel]") and len(second[1].encode("utf-16-le")) <= 2 * 32_767


def test_properties_are_found_through_references_and_alternatives():
    cases = {"a/b": {"properties": {"x": {"properties": {"deep": {}}}}, "anyOf": [{"$ref": "#/$defs/a~1b"}]}}
    schema = {"$defs": cases, "oneOf": [{"$ref": "#/$defs/a~1b"}, {"properties": {"y": {}, "x": {}}}, True]}
    assert sheet.schema_properties(schema) == ["x", "y"]
    assert sheet.schema_properties({"enum": [1]}) == []


def test_answers_cut_off_in_mid_json_are_counted_also_by_a_later_run(batch, tmp_path):
    for options in ((), ("--csv", "out.csv")):
        done = batch("id,prompt\na,Hi\nb,\nc,Ho\n", *constant(word="a long one"), *options)
        assert "1 of them failed and 2 cut off" in done.err
        assert "Row 1 is the first below the header" in done.err
        assert "Failed: row 2." in done.err and "Cut off: rows 1, 3. Run again with a higher" in done.err
    assert table(tmp_path / "out.csv")[1] == ["a", "Hi", done.records[0]["text"], "", "length", ""]


def test_a_failure_leaves_the_earlier_sheet(batch, tmp_path, monkeypatch):
    def fill_the_disk(*_):
        raise OSError(28, "No space left on device")

    (tmp_path / "out.csv").write_text("earlier")
    monkeypatch.setattr(sheet, "_answer_values", fill_the_disk)
    done = batch("prompt\nHi\n", "--csv", "out.csv")
    assert done.status == 1 and "out.csv: No space" in done.err and len(done.records) == 1
    assert (tmp_path / "out.csv").read_text() == "earlier" and not list(tmp_path.glob(".*.part"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("in.csv", "overwrite the input"),
        ("link.csv", "overwrite the input"),
        ("./out.jsonl", "overwrite the JSON Lines file"),
        ("other.jsonl", "end its name in .csv"),
        ("out.xlsx", "end its name in .csv"),
        ("missing/out.csv", "does not exist"),
        (".", "is a folder"),
    ],
)
def test_a_bad_place_for_the_sheet_is_refused_before_the_run(batch, tmp_path, name, message):
    (tmp_path / "link.csv").symlink_to("in.csv")
    done = batch("prompt\nHi\n", "--csv", name)
    assert done.status and message in done.err and not done.records
    assert (tmp_path / "in.csv").read_text() == "prompt\nHi\n"


def test_a_read_only_sheet_is_refused_before_the_run(batch, tmp_path, monkeypatch):
    (kept := tmp_path / "out.csv").write_text("mine")
    monkeypatch.setattr(os, "access", lambda path, mode: (str(path), mode) != ("out.csv", os.W_OK))  # as root, too
    done = batch("prompt\nHi\n", "--csv", "out.csv")
    assert done.status == 1 and "read-only" in done.err and not done.records and kept.read_text() == "mine"


def test_an_output_named_csv_still_gets_json_lines_and_is_never_taken_for_a_sheet(batch, tmp_path):
    done = batch("prompt\nHi\n", output="out.csv")
    assert done.status == 0 and done.records[0]["relume_batch"] == 1 and "--csv" in done.err
    before = (tmp_path / "out.csv").read_bytes()
    assert "a batch's answers" in batch("prompt\nHi\n", "--csv", "out.csv").err
    assert (tmp_path / "out.csv").read_bytes() == before


@pytest.mark.parametrize("name", ["in.xlsx", "in.ODS", "in.xls", "renamed.csv"])
def test_a_workbook_is_to_be_saved_as_csv(batch, name):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")
    done = batch(b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" if name == "in.xls" else packed.getvalue(), name=name)
    assert done.status == 1 and "save the sheet as CSV" in done.err and "--encoding" not in done.err


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.csv", 'Title\na.b;"c: [0]";Size {cm};"Two\nlines";0;;\n{0};{a.b};\\1;%s;;;\n'),
        ("x.jsonl", '{"a.b": "{0}", "c: [0]": "{a.b}", "Size {cm}": "\\\\1", "Two lines": "%s", "0": null}'),
    ],
)
def test_a_template_takes_any_name_and_cells_stay_text(tmp_path, name, content):
    (path := tmp_path / name).write_text(content)
    template = PromptTemplate("{{{a.b}}} {c: [0]} {Size {cm}} { Two lines }.{0}")
    assert [row.prompt for row in InputFile(path, template=template)] == ["{{0}} {a.b} \\1 %s."]


@pytest.mark.parametrize("text", ["no names", "{{a}}", "{a} {", "{a} }", "{a} {}", "{a} { }"])
def test_a_malformed_template_is_refused(text):
    with pytest.raises(ConfigError, match="--template"):
        PromptTemplate(text)


def test_a_template_gives_the_answers_of_its_prompts(batch):
    content = "Product,Review text\nkettle,Loud\nfan,\n,\n"
    done = batch(content, "--template", "Rate this {product}: {Review text}")
    assert "in row 2, a cell that --template names is empty" in done.err
    plain = batch("prompt\nRate this kettle: Loud\n", output="plain.jsonl")
    assert [done.records[0][key] for key in ("text", "input_hash")] == [
        plain.records[0][key] for key in ("text", "input_hash")
    ]
    assert "its columns are Product, Review text" in batch(content, "--template", "{Product} {Reviw}").err
    assert "several columns" in batch("a,A\n1,2\n", "--template", "{a}").err
    assert "not both" in batch(content, "--template", "{Product}", "--column", "Product").err
    assert "have no columns" in batch("Hi", "--template", "{prompt}", name="in.txt").err


def test_a_raw_template_may_spell_a_control_token_but_a_cell_may_not(batch, tiny_llama):
    tokenizer = relume.Tokenizer(tiny_llama)
    ending = tokenizer.get_eos_token()
    as_text, as_token = len(tokenizer.encode_with_types([ending])[0]), len(tokenizer.encode_ids(ending))
    done = batch(f"cell\n{ending}\n", "--raw", "--template", "{cell}" + ending)
    assert as_text > as_token and done.records[0]["prompt_tokens"] == as_text + 1
