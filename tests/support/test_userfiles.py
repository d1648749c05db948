import tomllib
import tracemalloc

import pytest

from lowering.errors import BadInput
from lowering.support.userfiles import MAX_BYTES, locate, read_table

TEXTS = {"plan.toml": '# é\nname = "wörter"\n[sizes]\ntp = 2\n', "plan.json": '{"name": "wörter",\n"sizes": {"tp": 2}}'}


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_every_way_to_save_a_file_reads_the_same(tmp_path, name, encoding, end):
    (tmp_path / name).write_bytes(TEXTS[name].replace("\n", end).encode(encoding))
    assert read_table(tmp_path / name) == {"name": "wörter", "sizes": {"tp": 2}}


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.toml", "a = 1\r\nb = \u201cx\u201d".encode(), "a.toml:2: not valid TOML: invalid value"),
        ("a.toml", b'\nplan = "plans\\my.toml"', "a.toml:2: not valid TOML: unescaped"),
        ("a.toml", b"a = [1,\n2,\n", r"a.toml:2: not valid TOML"),
        ("a.toml", "a = 1\n# é".encode("cp1252"), r"a.toml:2: is not valid UTF-8"),
        ("a.toml", "a = 1\nb = 2".encode("utf-16")[:-1], "a.toml:2: is not valid UTF-16"),
        ("a.toml", b"PK\x03\x04\0\0\xff", "a.toml:1: is not valid UTF-8"),
        ("a.json", b'{"a": 1,\n}', r"a.json:\d: not valid JSON: "),
        ("a.json", b'{"a": 1,\n"a": 2}', r"a.json:2: 'a' is given twice"),
        ("a.json", b"[1]", "expected a JSON object"),
        ("a.json", b"", "a.json:1: not valid JSON: expecting value"),
        pytest.param("a.json", b"[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_file_is_named_with_line_and_cause(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(BadInput, match=message):
        read_table(tmp_path / name)


def test_a_key_is_located_past_comments_and_longer_words(tmp_path):
    (path := tmp_path / "a.toml").write_text("# mesh\nmeshes = 1\nmesh = 2\n")
    assert locate(path, "mesh") == f"{path}:3"
    assert locate(path, "absent") == str(path)


@pytest.mark.parametrize(
    "nest",
    [
        lambda depth: ".".join(["a"] * depth) + " = 1",
        lambda depth: "x = '\"'\n" + " . ".join((['"#.\\""', "'b'"] * depth)[:depth]) + " = 1",
        lambda depth: "[" + ".".join(["a"] * (depth - 1)) + "]",
        lambda depth: "[[" + ".".join(["a"] * (depth - 2)) + "]]",
        lambda depth: 'x = {s = """ " """, ' + ".".join(["a"] * (depth - 1)) + " = 1}",
        lambda depth: "[a.a]\n" + ".".join(["a"] * (depth - 2)) + " = 1",
        lambda depth: "a = " + "[" * (depth - 1) + "]" * (depth - 1),
        lambda depth: '{"a": ' * depth + "1" + "}" * depth,
    ],
)
def test_nesting_has_a_limit_that_is_checked_before_memory_is_spent(tmp_path, nest):
    path = tmp_path / "deep"
    path.write_text(nest(32))
    assert read_table(path)
    for depth in (33, 5000):
        path.write_text(nest(depth))
        tracemalloc.start()
        try:
            with pytest.raises(BadInput, match="the limit is 32 levels"):
                read_table(path)
            assert tracemalloc.get_traced_memory()[1] < 2 * MAX_BYTES
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize("form", ["a = 1 # {}", '"{}" = 1', "a = '{}'", 'a = """\n"\n{}"""', "a = '{0}' # '{0}"])
def test_dots_in_comments_and_strings_are_no_nesting(tmp_path, form):
    (tmp_path / "a.toml").write_text(text := form.format("a." * 99 + "a"))
    assert read_table(tmp_path / "a.toml") == tomllib.loads(text)
