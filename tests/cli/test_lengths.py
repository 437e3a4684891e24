"""The reader of `plan --lengths`: each row is counted, reported as skipped, or refused."""

import gzip
from collections import Counter

import pytest

from vllm_neuron.cli import lengths


@pytest.fixture
def read(tmp_path):
    def read(content, column=None):
        (tmp_path / "sample").write_bytes(content.encode() if isinstance(content, str) else content)
        return lengths.read(tmp_path / "sample", column)

    return read


SAMPLES = {
    "bare": b"12\n1500\n\n12",
    "lone column": b"Anzahl\r12\r1500\r12\r",
    "title and total": b"Traffic, May\n\nid,Prompt Tokens,output_tokens\n"
    b'1,12,7\n2,"1,500",7\n3,12.0,7\n,,\nTotal,1524,21\n',
    "semicolons": "sep=;\nzeit;input_len\né;12,0\né;1.500\né;12\n".encode("cp1252"),
    "utf-16": "a\tContextTokens\r\n1\t12\r\n2\t1 500\r\n3\t 12 \r\n".encode("utf-16"),
    "prompts inside": b'\xef\xbb\xbfprompt,length\n"a,\n""b""",12\nc,1.5E+3\nprompt,length\nd,12\n'
    b"e,NA\n",
    "nested": b'{"usage": {"prompt_tokens": 12}}\n{"error": 1}\n'
    b'{"usage": {"prompt_tokens": "1500"}}\n\n{"usage": {"prompt_tokens": 12.0}}',
    "array": b'[\n {\n "length": 12\n },\n {"length": 1500}, {"length": 12}, {"length": null}]',
    "numbers": b"[12, 1500, 12]",
    "windows-1252": "id;prompt_tokens\r\n1;12\r\n2;1\xa0500\r\n3;12\r\n".encode("cp1252"),
    "shift-jis": "prompt,length\nこんにちは。,12\n東京の天気は表,1500\n雨,12\n".encode("cp932"),
    "cyrillic": "prompt,length\nЖизнь идёт,12\nЧья шляпа,1500\nДля людей,12\n".encode("cp1251"),
    **{
        name: '"tokens"\tid\r\n12\t1\r\n1500\t2\r\n12\t3\r\n'.encode(name)
        for name in ("utf-16-le", "utf-16-be", "utf-32", "utf-8-sig")
    },
    "title like a heading": b"Prompt lengths,\nid,prompt_tokens\na,12\nb,1500\nc,12\n",
    "quoted tabs": b'prompt\tlength\n"a\nb ""c"""\t12\n"Hi" she said\t1500\nd\t12\n',
    "table in a prompt": b'prompt,length\n"a,1\nb,2\nc",12\nd,1500\ne,12\n',
    "rows of one number": b"[[12], [1500], [12]]",
    "gzip": gzip.compress(b"tokens\n12\n1500\n12\n"),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_however_it_was_saved(read, name):
    assert read(SAMPLES[name]).counts == {12: 2, 1500: 1}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("shift", range(4))
def test_a_long_file_of_wide_characters(read, encoding, shift):
    rows = "x" * shift + ("😀" * 50 + ",1\u202f500\n") * 400
    assert read(f"größe,length\n{rows}".encode(encoding)).counts == {1500: 400}


@pytest.mark.parametrize(
    "first",
    ["#1", "# A heading", "Sum these", "Total the bill", "Mean girls", "Average of 2 and 4"],
)
def test_a_row_is_not_dropped_for_its_first_cell(read, first):
    sample = read(f"id,prompt_tokens\n{first},100\n{first},100\nx,700\n{first},300\n")
    assert sample.counts == {100: 2, 300: 1, 700: 1} and not sample.skipped


@pytest.mark.parametrize(
    ("content", "column", "skipped"),
    [
        ("id,who,length\n1,a,100\n2,sum,300\n,Total,400\n", "length", {"a total": (1, 4)}),
        ("length,who\n100,a\n300,b\n400,Total (2 rows)\n200,Mean\n", "length", {"a total": (2, 4)}),
        ("id,len\nTotal,400\na,100\nb,300\n", "len", {"a total": (1, 2)}),
        (
            "id,len\na,100\nSubtotal,100\nb,300\nSubtotal,300\nSum,=SUM(B)",
            "len",
            {"a total": (3, 3)},
        ),
        ("Anzahl\n100\n300\nTotal: 400\n", "Anzahl", {"a total": (1, 4)}),
        (
            "NA\n100\n\n0\n300",
            None,
            {"no length": (1, 1), "empty": (1, 3), "a length of 0": (1, 4)},
        ),
        (
            'p,len\n"a\nb",100\n# note\np,len\nc,300\n(2 rows)\n',
            "len",
            {"a comment": (1, 4), "the headings again": (1, 5), "too few cells": (1, 7)},
        ),
        ('{"error": {"count": 3}}\n{"count": 100}\n{"count": 300}', "count", {"no such": (1, 1)}),
        ('{"len": 100}\n{"error": {"length": 3}}\n{"len": 300}', "len", {"no such": (1, 2)}),
        (
            '{"count": 2}\n{"input_len": 100}\n\n{"error": {"count": 3}}\n{"input_len": 300}',
            "input_len",
            {"no such": (2, 1)},
        ),
        ('{"messages": [{}], "input_len": 100}\n{"input_len": 300}', "input_len", {}),
    ],
)
def test_what_is_skipped_is_reported(read, content, column, skipped):
    """``skipped`` has the start of each reason, with the number of rows and the first line."""
    sample = read(content)
    assert (sample.counts, sample.column) == ({100: 1, 300: 1}, column)
    assert len(sample.skipped) == len(skipped)
    for start, expected in skipped.items():
        (found,) = (each for reason, each in sample.skipped.items() if reason.startswith(start))
        assert (found.rows, found.first_line) == expected


def test_naming_the_column_settles_it(read):
    assert read('{"count": 4, "data": [1, 2, 3, 4]}', "count").counts == {4: 1}
    assert read('{"tokens": 4, "usage": {"tokens": 9}}', "tokens").counts == {4: 1}
    assert read("id;Größe\n1;1\xa0500\n".encode("cp1252"), "größe").counts == {1500: 1}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no prompt lengths"),
        (b"a,b\n1,2\n", "--column"),
        (b"12,345\n13,346\n", "--column"),
        (b"prompt_tokens,input_len\n1,2\n", "both prompt_tokens and input_len"),
        (b"length\n5\n-3\n", "line 3: '-3'"),
        (b"length\n5\n2.5\n", "line 3"),
        (b"length\n5\n#DIV/0!\n", "line 3"),
        (b"length,b\n1,500,7\n", "3 cells under 2"),
        (b'{"length": 5}\n{"length": 1.234}', "line 2"),
        (b'{"length": 5}\n{"length": ', "line 2: the record is not JSON"),
        (b'{"size": 5}', "--column"),
        (b"id,length\n#1,5\n#2,1O0\n", "line 3: '1O0'"),
        (b"1O0\n200\n300\n", "line 1: '1O0' .* Correct it"),
        (b"about 120\n200\n", "line 1: 'about 120'"),
        (b"#REF!\n200\n", "line 1: '#REF!'"),
        (b"Anzahl\nl00\n200\n", "line 2: 'l00'"),
        (b"id,length\na,100\nb,300\nTotal,999\n", "line 4: .* labelled 'Total'.* Delete the row"),
        (b"id,length\nTotal,999\na,100\n", "line 2: .* labelled 'Total'"),
        (b"id,length\na,100\nb,300\nc,50\n,450\n", "line 5: .* sum of all the others"),
        (b'prompt\tlength\n"Hi\t100\nb\t200\nc\t300\n', "line 2: .* quotation mark"),
        (b'prompt\tlength\n"Hi\t100\nb\t200\nbye"\t300\n', "line 2: .* quotation mark"),
        (b'length\tprompt\n100\t"Hi\n200\tbye"\n', "line 2: .* quotation mark"),
        (b'prompt,length\na,5\n"Hi,100\nb,200\n', "line 3: .* quotation mark"),
        (b'prompt\tlength\na\t5\n"Hi\t100\n', "line 3: .* quotation mark"),
        (b'{"count": 4, "data": [100, 200, 300, 400]}', r"line 1: .*jq -c '\.data\[\]'"),
        (b'{"count": 1, "data": [{"prompt_tokens": 100}]}', "list data"),
        (b'{"data": [{"prompt_tokens": 100}]}', "list data"),
        (b'{"error": {"count": 3}}', "--column"),
        (b'{"length": 5}\n{"count": 3}', "line 2: both length and count"),
        (b"[[100, 20], [300, 45]]", "line 1: the rows are lists"),
        (b"[100, 20]\n[300, 45]\n", "line 2: the rows are lists"),
        (b"[100, 20", "never closed"),
        (gzip.compress(b"length\n5\n")[:-9], "ended before"),
        (b"PK\x03\x04", "Save it as CSV"),
    ],
)
def test_what_cannot_be_read_says_why(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


@pytest.mark.parametrize("row", ["{},{}\n", '{{"id": {}, "b": {}}}\n'])
def test_many_rows(read, row):
    rows = "".join(row.format(index, index % 100 + 1) for index in range(10_000))
    counts = read("id,b\n" * (row[1] == "}") + rows, "b").counts
    assert counts == Counter(dict.fromkeys(range(1, 101), 100))


def test_the_first_character_beyond_ascii_may_come_late(read):
    assert read(("id;length\n" + "a;12\n" * 20_000 + "é;1\xa0500").encode("cp1252")).counts == {
        12: 20_000,
        1500: 1,
    }
