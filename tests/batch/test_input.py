import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ferrule import UsageError
from ferrule.batch._spool import Spool

ROWS = [("a", "Où, alors?"), ("b", 'say "hi"; go')]
CSV = 'id,prompt\na,"Où, alors?"\nb,"say ""hi""; go"\n'
JSONL = "".join(json.dumps({"id": name, "prompt": prompt}, ensure_ascii=False) + "\n" for name, prompt in ROWS)


def spooled(source, template=None, format=None):
    spool = Spool()
    try:
        spool.fill(source, template, format)
        return list(spool.rows()), spool.digest
    finally:
        spool.close()


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return spooled(tmp_path / name, **options)[0]

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("a.csv", CSV.replace("\n", "\r").rstrip()),
        ("a.csv", "Questions, spring\n,\n" + CSV.replace("id,prompt", " ID , Prompt,,") + ",\n\n"),
        ("a.csv", 'sep=;\nid;prompt\na;Où, alors?\nid;prompt\nb;"say ""hi""; go"\n'),
        ("a.tsv", 'prompt\tnote\tid\nOù, alors?\tx\ta\nsay "hi"; go\t\tb\n'),
        ("a.csv", 'id,"Right\nanswer",prompt,notes\na,1,"Où, alors?",\nb,2,"say ""hi""; go",\n'),
        ("a.csv", 'id, prompt\na, "Où, alors?"\nb, say "hi"; go\n'),
        ("a.jsonl", JSONL),
        ("a.ndjson", "\ufeff" + JSONL.replace("\n", "\r\n\r\n")),
        ("a.jsonl", JSONL.replace('"id"', '"ID"').replace('"prompt"', '"extra": [], "Prompt"')),
    ],
)
def test_every_way_of_saving_is_the_same_input(read, tmp_path, name, content):
    assert [(row.id, row.prompt) for row in read(name, content)] == ROWS
    assert spooled(tmp_path / name)[1] == spooled({"id": name, "prompt": prompt} for name, prompt in ROWS)[1]


def test_text_is_a_prompt_a_line(read):
    rows = read("a.txt", "\ufeffone, 1\r\n\r\ntwo\u2028still two")
    assert [(row.id, row.line, row.prompt) for row in rows] == [(1, 1, "one, 1"), (2, 3, "two\u2028still two")]


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b'{"prompt": "cut', "not valid JSON"),
        (b"[1]", "must be a JSON object"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b'{"prompt": " "}', "prompt is empty"),
        (b'{"prompt": 7}', "must be text"),
        (b'{"question": "x"}', "it has question, but no prompt"),
        (b'{"id": 1.5, "prompt": "x"}', "its id must be"),
        (b'{"prompt": "x", "tool": "t"}', "both"),
        (b'{"tool": "t", "arguments": [1]}', "must be a JSON object"),
        (b'{"tool": "t", "arguments": {"a": NaN}}', "not valid JSON"),
        (b'{"tool": "t", "args": {}}', "must be named 'arguments'"),
    ],
)
def test_a_bad_row_spares_its_neighbours(read, line, problem):
    first, bad, last = read("a.jsonl", b'{"id": 2, "prompt": "a"}\n\n' + line + b'\n{"id": 3, "prompt": "c"}')
    assert (first.prompt, last.prompt, bad.line, bad.id) == ("a", "c", 3, "(row 2)")
    assert problem in bad.problem


def test_csv_rows_know_their_lines_and_can_be_calls(read):
    rows = read("a.csv", 'prompt,tool,arguments\n"two\nlines"\n,t,"{""a"": 1}"\nwhat, is, this, then\n"a"b\n')
    assert [row.line for row in rows] == [2, 4, 5, 6]
    assert (rows[0].prompt, rows[1].tool, rows[1].arguments) == ("two\nlines", "t", {"a": 1})
    assert "4 cells" in rows[2].problem and "quotes" in rows[3].problem


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"id":1,"prompt":"a"}\n\n{"id":"1","prompt":"b"}', "duplicate id '1', on lines 1 and 3"),
        ("a.json", '[\n{"prompt": "a"}\n]', "one JSON document"),
        ("a.jsonl", "\n", "no row that can be run"),
        ("a.jsonl", '{"q": "a"}', "line 1: it has q"),
        ("a.csv", "question\nwhy", "no header names 'prompt'"),
        ("a.csv", "prompt,Prompt\na,b", "two columns"),
        ("a.csv", 'prompt\n"never closed\nnext\nlast', "line 2: its quotes"),
        ("a.csv", CSV.encode("utf-16"), "not UTF-8"),
        ("a.xlsx", "PK", "save its sheet as CSV"),
        ("a.dat", "x", "--format"),
        ("a.txt", "Title\t\nid\tprompt\n1\thi", "line 2 looks like a table's header"),
        ("a.txt", CSV, "line 1 looks like a table's header"),
    ],
)
def test_an_ambiguous_file_is_refused(read, name, content, message):
    with pytest.raises(UsageError, match=message):
        read(name, content)


def test_cells_keep_their_commas_and_indentation(read):
    assert [row.prompt for row in read("a.tsv", "prompt\none, two\nthree,")] == ["one, two", "three,"]
    assert read("a.csv", 'id,"Some\ncode"\n1,    pass', template="{some code}")[0].prompt == "    pass"


def test_text_that_only_resembles_a_table_is_text(read):
    assert len(read("a.txt", 'Sort these:\nhammer, tool, "nail\nprompt')) == 3
    assert len(read("a.txt", CSV, format="text")) == 3


def test_an_id_that_pandas_made_a_float_is_a_whole_number(read):
    whole, rounded = read("a.jsonl", '{"id": 7.0, "prompt": "a"}\n{"id": 1e17, "prompt": "b"}')
    assert (repr(whole.id), whole.problem) == ("7", None) and "its id must be" in rounded.problem


def test_an_iterable_that_does_not_give_rows_is_refused():
    class Frame(list):
        columns = ("id", "prompt")

    for rows, advice in ((Frame(Frame.columns), "to_dict"), (io.StringIO(JSONL), "pass its path")):
        with pytest.raises(UsageError, match=advice):
            spooled(rows)


def test_a_template_fills_in_names_and_nothing_else():
    rows, _ = spooled([{"The Q": "{x}", "a.b": [1, None]}, {"The Q": "y"}], "{{{the q}}} {a.b}")
    assert rows[0].prompt == "{{x}} [1,null]"
    assert rows[1].problem == "it has no 'a.b' for the template"
    for template in ("{", "{}", "plain", '{"a": 1}', "{q!r}"):
        with pytest.raises(UsageError, match="template"):
            spooled([{"q": "x"}], template)


PROMPTS = st.text(st.sampled_from('ab,;|\t"\n é\u2028'), min_size=1).filter(str.strip)


@given(st.lists(PROMPTS, min_size=1), st.sampled_from(",;\t|"))
def test_whatever_a_csv_writer_saves_is_read_back(tmp_path_factory, prompts, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("id", "prompt"), *enumerate(prompts)])
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(text.getvalue().encode())
    assert [row.prompt for row in spooled(path)[0]] == prompts
