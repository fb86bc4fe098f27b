"""Reading prompts files, as editors and spreadsheets save them."""

import pytest

from sigmaserve.bulk.prompts import read_prompts
from sigmaserve_models.utils.errors import SetupError

HEADER = "prompt,negative,width,steps,guidance,sampler"
JSON_LINES = (
    '{"prompt": "a fox, red", "negative": "blurry", "width": 1024, "numInferenceSteps": "20", "guidance": 7.5}\n'
    '{"caption": "a cat", "negative": NaN, "width": null, "sampler": "dpmpp_2m", "schedule": "karras"}'
)
EXPECTED_ROWS = [
    {"prompt": "a fox, red", "negative_prompt": "blurry", "width": 1024, "steps": 20, "guidance": 7.5},
    {"prompt": "a cat", "sampler": "dpmpp_2m", "schedule": "karras"},
]


@pytest.fixture
def read_file(tmp_path):
    def write_and_read(filename, content, encoding=None):
        (tmp_path / filename).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_prompts(tmp_path / filename, encoding)

    return write_and_read


def get_prompts(rows):
    return {line_number: row["prompt"] for line_number, row in rows.items()}


@pytest.mark.parametrize(
    ("encoding", "bom"),
    [("utf-8", ""), ("cp1252", "")] + [(f"utf-{name}", "\ufeff") for name in ("8", "16-le", "16-be", "32-le", "32-be")],
)
@pytest.mark.parametrize(
    ("filename", "text"),
    [
        ("plain.txt", 'café, "noir"\n  a fox \n\n'),
        ("windows.txt", 'café, "noir"\r\na fox\r\n'),
        ("cells.txt", '"café, ""noir"""\t\r\na fox\t\r\n'),
        ("pasted.txt", '```text\ncafé, "noir"\na fox\n```'),
        ("cells.csv", '"café,\n""noir""",,\r\na fox,,\r\n,,\r\n'),
        ("column.csv", 'Prompt\n"café, ""noir"""\na fox'),
        ("titled.csv", 'My prompts\n\ncaption\n"café, ""noir"""\na fox'),
        ("table.csv", 'My prompts;\nid;prompt\n1;"café, ""noir"""\n2;a fox\n;\n'),
        ("rows.jsonl", '{"prompt": "café, \\"noir\\""}\r\n\r\n"a fox"'),
    ],
)
def test_all_layouts_and_encodings_give_same_prompts(read_file, filename, text, encoding, bom):
    rows = read_file(filename, (bom + text).encode(encoding), "cp1252" if encoding == "cp1252" else None)
    assert list(rows.values()) == [{"prompt": 'café, "noir"'}, {"prompt": "a fox"}]


@pytest.mark.parametrize(
    ("content", "line_number"),
    [
        ("a fox\n一只狐狸\n".encode("gbk"), 2),
        ("café\r\na fox\r\n".encode() + b"a cat\xa0\r\n", 3),
        (b"a fox\ra cat\xa0\r", 2),
        ("a fox\na cat\n".encode("utf-16") + b"\x00\xd8a\x00", 3),
        ("a fox".encode("utf-16-le"), 1),
    ],
)
def test_undecodable_file_error_names_line_and_encoding_option(read_file, content, line_number):
    with pytest.raises(SetupError, match=rf"(?i)line {line_number}\b.*--encoding"):
        read_file("prompts.txt", content)


def test_encoding_option_applies_unless_a_byte_order_mark_declares_another(read_file):
    for encoding in ("gbk", "utf-8-sig", "utf-16"):
        assert get_prompts(read_file("prompts.txt", "一只狐狸".encode(encoding), "GBK")) == {1: "一只狐狸"}


@pytest.mark.parametrize("encoding", ["ansi-ish", "base64", "undefined"])
def test_unknown_encoding_is_rejected(read_file, encoding):
    with pytest.raises(SetupError, match=encoding):
        read_file("prompts.txt", "a fox", encoding)


@pytest.mark.parametrize(
    ("filename", "text"),
    [
        ("a.csv", f'{HEADER}\n"a fox, red",blurry,1024,20,7.5,\na cat,,,,,DPM++ 2M Karras'),
        ("a.txt", f'{HEADER}\n"a fox, red",blurry,"1,024",20.0,7.5\na cat,,,NA,,dpm++2m karras'),
        (
            "a.csv",
            "sep=;\nText;Negative Prompt;Width;num_steps;Guidance;sampler_name\n"
            "a fox, red;blurry;1.024;20;7,5;\na cat;;;;;dpmpp_2m_karras",
        ),
        (
            "a.tsv",
            "caption\tnegative\twidth\tsteps\tguidance\tsampler\tschedule\n"
            "a fox, red\tblurry\t1024\t20\t7.5\na cat\t\t\t\t\tdpmpp_2m\tkarras",
        ),
        ("a.jsonl", JSON_LINES),
        ("a.txt", JSON_LINES),
    ],
)
def test_rows_set_request_fields(read_file, caplog, filename, text):
    assert list(read_file(filename, text).values()) == EXPECTED_ROWS
    assert not caplog.records


def test_size_and_sigmas_cells_are_split(read_file):
    rows = read_file("a.csv", 'prompt,size,sigmas\na fox,64 × 32,"[10, 2.5]"')
    assert rows == {2: {"prompt": "a fox", "width": 64, "height": 32, "sigmas": [10, 2.5]}}


def test_dataset_size_and_unknown_columns_are_reported_once_and_ignored(read_file, caplog):
    rows = read_file(
        "a.csv", "image,caption,width,label,steps\n1.jpg,a fox,4032,fox,3\n2.jpg,,640,,\n3.jpg,a cat,9,cat,"
    )
    assert rows == {2: {"prompt": "a fox", "steps": 3}, 4: {"prompt": "a cat"}}
    assert [message.rpartition(": ")[2] for message in caplog.messages] == ["image, width, label", "3"]


def test_prompt_column_takes_precedence_over_caption(read_file):
    assert get_prompts(read_file("a.csv", "caption,prompt\nFigure 1,a fox\nFigure 2,")) == {2: "a fox"}
    assert get_prompts(read_file("a.csv", "prompt,caption\na fox,\n,Figure 2")) == {2: "a fox"}


@pytest.mark.parametrize(
    "lines",
    [
        ["a fox", "a poster, caption, red", "a cat"],
        ["caption, a red poster", "a fox"],
        ["a fox", "a poster, text, image", "a cat, blue, big"],
        ["terminal, prompt, green", "a fox"],
        ["a woman, mask, red", "a fox"],
        ['"Hello" on a wall', '"a fox', "a cat"],
        ['{"scene": "a fox"}', "{red|blue} cat"],
    ],
)
@pytest.mark.parametrize("filename", ["a.csv", "a.txt"])
def test_file_without_header_loses_no_row(read_file, filename, lines):
    assert get_prompts(read_file(filename, "\n".join(lines))) == dict(enumerate(lines, 1))


def test_comma_separated_word_prompt_is_not_a_header(read_file):
    rows = read_file("tags.txt", "terminal, prompt, green\nprompt")
    assert get_prompts(rows) == {1: "terminal, prompt, green", 2: "prompt"}


def test_unquoted_tsv_keeps_its_quotes(read_file):
    assert get_prompts(read_file("a.tsv", 'prompt\tsteps\n"Hello" on a wall\t3')) == {2: '"Hello" on a wall'}


def test_line_numbers_count_records_as_in_format_1(read_file):
    rows = read_file("a.csv", 'Title\nid,prompt\n1,"a\nfox"\n\n2,a cat')
    assert get_prompts(rows) == {3: "a fox", 5: "a cat"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no prompts"),
        (b" \r\n", "no prompts"),
        (b"PK\x03\x04\0\0", "not plain text"),
        (b"id,prompt\n1,a fox, red", "line 2: the row has more cells"),
        (b'id,prompt\n1,"a fox\n2,a cat', "line 2: a quote is unbalanced"),
        *[(f"prompt,{name}\na fox,3", f"the column {name}") for name in ("seed", "n", "Model", "output_format")],
        (b"id;idea\n1;a fox", "none is named prompt"),
        (b"idea,width\na fox,32\na cat", "none is named prompt"),
        (b"a fox\ncaption\na cat", "line 2: this could be a header or a prompt"),
        (b"a fox\na poster,caption,red\na cat", "line 2: this could be a header or a prompt"),
        (b"prompt,steps\na fox,3\na cat,many", "line 3: 'many' is invalid: steps"),
        (b"prompt;steps\na fox;1.000", "line 2: steps=1.000 is ambiguous"),
        (b"prompt;sigmas\na fox;14,6 5,2", "decimal commas"),
        (b"prompt,steps,num_steps\na fox,3,4", "steps is set twice"),
        (b'{"prompt": "a fox"}\n{"prompt": "a cat", "seed": 1}', "line 2: the column seed"),
        (b'{"prompt": "a fox"}\n{"prompt": "a cat"', "line 2: invalid JSON"),
        (b'{"prompt": "a fox"}\n[1]', "line 2: expected a JSON object"),
        (b'{"prompt": "a fox", "prompt": "a cat"}', "prompt is set twice"),
        (b'{"prompt": "\\ud800"}', "line 1"),
        pytest.param(b'{"prompt": "a fox"}\n' + b"[" * 10**5, "line 2: invalid JSON", id="deep_nesting"),
    ],
)
def test_invalid_file_raises_setup_error(read_file, content, message):
    with pytest.raises(SetupError, match=message):
        read_file("prompts.csv", content)
