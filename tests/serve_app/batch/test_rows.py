import pytest

from serve_app.batch.errors import JobError, RowError
from serve_app.batch.recipe import CHAT, COMPLETIONS, Recipe, custom_id
from serve_app.batch.row import Row
from serve_app.batch.rows import read_rows

CSV = 'id,prompt\na,"Hi, you"\nb,"Say ""café""\nnow"\n'
JSONL = '{"id": "a", "prompt": "Hi, you"}\n{"id": "b", "prompt": "Say \\"café\\"\\nnow"}\n'


@pytest.fixture
def read(tmp_path):
    def read(name, content, encoding=None):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_rows(tmp_path / name, frozenset({"prompt"}), encoding))

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.csv", CSV),
        ("in.CSV", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("in.csv", CSV.encode("utf-16")),
        ("in.csv", CSV.encode("utf-16-be")),
        ("in.csv", 'sep=;\nID; Prompt ;\na;Hi, you;\n;;\n\nb;"Say ""café""\nnow";\n'),
        ("in.csv", 'Prompts, "draft\n\n' + CSV),
        ("in.csv", CSV.replace("\nb,", "\n\ufeffid,prompt\nb,")),
        ("in.csv", f"```csv\n{CSV}```\n"),
        ("in.txt", 'id\tprompt\na\tHi, you\nb\t"Say ""café""\nnow"\n'.encode("utf-16")),
        ("in.jsonl", JSONL.replace("\n", "\r\n\r\n").replace("prompt", "Prompt").encode("utf-16")),
        ("in.txt", f"```json\n{JSONL}```"),
    ],
)
def test_files_read_alike_however_they_were_saved(read, name, content):
    rows = [(custom_id(row, 0), row.cells["prompt"], row.fault) for row in read(name, content)]
    assert rows == [("a", "Hi, you", None), ("b", 'Say "café"\nnow', None)]


def test_commas_are_text_in_plain_text_and_in_a_single_column(read):
    assert read("in.txt", "a, b\n\nc\n") == [Row(1, {"prompt": "a, b"}), Row(3, {"prompt": "c"})]
    assert read("in.csv", "prompt\na, b\n") == [Row(2, {"prompt": "a, b"})]


def test_a_bad_row_has_the_line_where_it_starts(read):
    rows = read("in.csv", "Title\n" + CSV + "c,Hi, you\nd,Hi\n")
    assert [(row.line, bool(row.fault)) for row in rows] == [(3, False), (4, False), (6, True), (7, False)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.csv", CSV.encode("cp1252"), "line 3 .* --encoding"),
        ("in.csv", b"PK\3\4\0\0", "cannot be read as a workbook"),
        ("in.csv", "id,text\na,b\n", "the column 'prompt'.* 'id', 'text'"),
        ("in.csv", "prompt,Prompt\na,b\n", "two columns"),
        ("in.csv", "Prompt\n" + CSV, "line 1 or line 2"),
        ("in.csv", 'id,prompt\na,"open\nb,swallowed\n', "quotes of the row at line 2"),
        ("in.json", '[{"prompt": "a"}]', "JSON array"),
    ],
)
def test_an_ambiguous_file_is_refused_with_the_cause(read, name, content, message):
    with pytest.raises(JobError, match=message):
        read(name, content)


def test_a_named_encoding_is_used(read):
    assert read("in.txt", b"caf\xe9", "cp1252") == [Row(1, {"prompt": "café"})]


def test_a_template_fills_in_columns_once_and_keeps_other_braces():
    recipe = Recipe('{First Name} is {{ age }}: {"a": {"b": 1}}', system="Be brief.")
    row = Row(1, {"first_name": "{age}", "age": 7})
    route, body = recipe.request(row, "x", "/v1/completions")
    assert (route, body["prompt"]) == (COMPLETIONS, 'Be brief.\n\n{age} is 7: {"a": {"b": 1}}')
    with pytest.raises(RowError, match="no 'age'"):
        recipe.request(Row(1, {"first_name": "Al"}), "x", "/v1/chat/completions")


def test_a_request_keeps_its_own_settings_unless_a_retry_raises_its_limit():
    own = {"messages": [{"role": "system", "content": "Mine"}], "seed": 0, "max_completion_tokens": 5}
    row = Row(1, {"url": CHAT, "body": own | {"stream": True}})
    assert Recipe(system="No", max_tokens=9).request(row, "x", CHAT) == (CHAT, own | {"service_tier": "flex"})
    assert Recipe(max_tokens=9, raises_limits=True).request(row, "x", CHAT)[1]["max_completion_tokens"] == 9
    with pytest.raises(RowError, match="url must be"):
        Recipe().request(Row(1, {"url": "/v1/moderations", "body": {}}), "x", CHAT)


def test_a_file_beside_a_request_of_its_own_is_refused_and_not_left_out():
    recipe = Recipe(file_columns=("scan",))
    assert recipe.files_of(Row(1, {"body": {"messages": []}})) == []
    with pytest.raises(RowError, match="put the file in its body"):
        recipe.files_of(Row(1, {"body": {"messages": []}, "scan": "a.png"}))
