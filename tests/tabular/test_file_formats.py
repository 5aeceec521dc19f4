"""Encodings, compression, JSON, Parquet and malformed tables, through `read_table_chunks`."""

import bz2
import csv
import gzip
import json
import lzma
import tracemalloc

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from surefoot.errors import SurefootError
from surefoot.io import text_files
from surefoot.tabular.readers import delimited, json_records, table_files
from surefoot.tabular.readers.table_files import read_table_chunks

NUMERIC_ROWS = "".join(f"{index / 7:.2f},{index % 9},{50 + index % 13}\n" for index in range(100))
RECORDS = [{"a": index / 2, "b": f"[{index}], {{x}}"} for index in range(30)]


@pytest.fixture
def read_content(tmp_path):
    def read_content(content, name="table.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return pd.concat(read_table_chunks(path))

    return read_content


def encode_table(values, encoding):
    rows = "".join(f"{index * 1.5},{value},{index}\n" for index, value in enumerate(values))
    return f"a,city,y\n{rows}".encode(encoding)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("encoding", "values"),
    [
        ("cp1251", ["Москва", "Казань", "Самара"]),
        ("koi8-r", ["Москва", "Казань"]),
        ("shift_jis", ["東京", "大阪", "名古屋"]),
        ("shift_jis", ["はい", "いいえ"]),
        ("gbk", ["北京", "上海", "广州"]),
        ("euc_kr", ["서울", "부산"]),
        ("cp1250", ["Łódź", "Kraków", "Gdańsk"]),
        ("cp1252", ["Málaga", "A Coruña"]),
        ("cp1252", ["£5", "£7"]),
        ("cp1252", ["€5", "café"]),
        ("cp1252", ["12 °C", "5 m²"]),
        ("utf-8", ["charset=windows-1252", "Zürich"]),
        ("utf-8", ["<meta charset=koi8-r>", "Zürich"]),
        ("utf-16", ["Москва", "東京", "👍"]),
    ],
)
def test_read_table_chunks_decodes_encoding(encoding, values, read_content):
    assert read_content(encode_table(values * 50, encoding))["city"].tolist() == values * 50


def test_read_table_chunks_logs_inferred_encoding(read_content, monkeypatch):
    messages = []
    monkeypatch.setattr(text_files.log, "warning", messages.append)
    read_content(encode_table(["Москва", "Казань"], "cp1251"))
    assert "decoded as cp1251, as in 'Москва'" in messages[0]


@pytest.mark.slow
@pytest.mark.parametrize("block_size", range(15, 24))
def test_read_table_chunks_decodes_utf8_character_split_by_sample(
    block_size, read_content, monkeypatch
):
    monkeypatch.setattr(text_files, "BLOCK_SIZE", block_size)
    assert read_content(encode_table(["x東京y"], "utf-8"))["city"].tolist() == ["x東京y"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (encode_table(["Zürich", "Genève"], "cp850"), "encoding cannot be identified"),
        (encode_table(["Москва"], "utf-16-le"), "no byte-order mark"),
        (encode_table(["Zürich"] * 60_000, "utf-8") + b"1,Z\xfcrich,2\n", "encoding changes"),
    ],
    ids=["unidentified", "no byte-order mark", "mixed"],
)
def test_read_table_chunks_rejects_undecodable_text(content, message, read_content):
    with pytest.raises(SurefootError, match=message):
        read_content(content)


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_read_table_chunks_rejects_expanded_size_before_first_chunk(
    suffix, module, tmp_path, monkeypatch
):
    monkeypatch.setattr(table_files, "MAX_BYTES", 20_000)
    path = tmp_path / f"table.csv.{suffix}"
    path.write_bytes(module.compress(f"a,b,y\n{NUMERIC_ROWS * 30}".encode()))
    with pytest.raises(SurefootError, match="expands to more than the limit"):
        next(read_table_chunks(path))


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz"])
def test_read_table_chunks_rejects_invalid_compressed_data(suffix, read_content):
    with pytest.raises(SurefootError, match="Cannot read"):
        read_content("a,b,y\n" + NUMERIC_ROWS, f"table.csv.{suffix}")


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["csv", "json"])
def test_read_table_chunks_peak_memory_is_independent_of_file_size(suffix, tmp_path, monkeypatch):
    for module in (delimited, json_records):
        monkeypatch.setattr(module, "CHUNK_LENGTH", 2**20)

    def measure_peak_bytes(row_count):
        frame = pd.DataFrame({"a": range(row_count), "b": "x" * 20_000})
        text = frame.to_csv(index=False) if suffix == "csv" else frame.to_json(orient="records")
        path = tmp_path / f"table.{suffix}.gz"
        path.write_bytes(gzip.compress(text.encode(), 1))
        tracemalloc.start()
        try:
            for _ in read_table_chunks(path):
                pass
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    small_file_peak = measure_peak_bytes(250)
    assert measure_peak_bytes(1250) < 1.2 * small_file_peak


def test_read_table_chunks_rejects_unbounded_line(read_content, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_RECORD_LENGTH", 1000)
    with pytest.raises(SurefootError, match="line 2 exceeds the limit"):
        read_content("a,b\n" + "1," * 1000)


@pytest.mark.slow
@pytest.mark.parametrize("separator", [",", ";", "\t"])
@pytest.mark.parametrize("text", ["x" * 200_000, "one, two " * 25_000 + "end"], ids=["x", "prose"])
def test_read_table_chunks_reads_long_field_in_first_row(text, separator, read_content):
    expected = pd.DataFrame({"a": ["1", "2", "3"], "text": [text, "b", "c"], "y": ["4", "5", "6"]})
    actual = read_content(expected.to_csv(index=False, sep=separator))
    assert actual.to_dict("list") == expected.to_dict("list")


def test_read_table_chunks_restores_csv_field_limit(read_content):
    previous_limit = csv.field_size_limit()
    read_content("a,b,y\n" + NUMERIC_ROWS)
    assert csv.field_size_limit() == previous_limit


@pytest.mark.parametrize(
    "content",
    [json.dumps(RECORDS), json.dumps(RECORDS, indent=2), "\n".join(map(json.dumps, RECORDS))],
    ids=["array", "indented", "lines"],
)
def test_read_table_chunks_reads_json_records_across_blocks(content, read_content, monkeypatch):
    monkeypatch.setattr(json_records, "BLOCK_SIZE", 17)
    monkeypatch.setattr(table_files, "CHUNK_ROWS", 7)
    assert read_content(content, "table.json").to_dict("records") == RECORDS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps(RECORDS)[:-1], "record 31 is truncated"),
        (json.dumps(RECORDS)[:-9], "record 30 is truncated"),
        ("[[1, 2], [3, 4]]", "record 1 is not a JSON object"),
        (pd.DataFrame(RECORDS).to_json(), "one object for the entire table"),
        (json.dumps({"count": 30, "data": RECORDS}), "one object for the entire table"),
    ],
    ids=["unclosed", "truncated", "arrays", "columns", "envelope"],
)
def test_read_table_chunks_rejects_other_json_layout(content, message, read_content):
    with pytest.raises(SurefootError, match=message):
        read_content(content, "table.json")


@pytest.mark.parametrize(
    "row_format",
    [
        "{label}\tcall me at home on day {index} please",
        "name{index},{number},{label}",
        "2024-01-{day},{label},word{index}",
    ],
)
def test_read_table_chunks_rejects_missing_header(row_format, read_content):
    rows = [
        row_format.format(
            index=index, label="spam" if index % 5 else "ham", number=index * 3.5, day=10 + index
        )
        for index in range(20)
    ]
    with pytest.raises(SurefootError, match="no header"):
        read_content("\n".join(rows))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("header", "row_format"),
    [
        ("spam,text", "{label},call me at home on day {index}"),
        ("country,2019", "land{index},{index}"),
        ("sample,400.5,401", "s{index},{index},0.5"),
        ("How do you feel today?,What else is new?", "I feel fine {index},not much at all"),
    ],
)
def test_read_table_chunks_accepts_header_that_resembles_data(header, row_format, read_content):
    rows = [
        row_format.format(index=index, label="spam" if index % 5 else "ham") for index in range(20)
    ]
    assert read_content("\n".join([header, *rows])).columns.tolist() == header.split(",")


@pytest.mark.parametrize(
    "header",
    ["size,size,y\nmean,max,mean\n", "a,b,y\nmm,kg,\n", "a,b,y\nWidth,Mass,Price\n"],
    ids=["multi-index", "units", "descriptions"],
)
def test_read_table_chunks_rejects_second_header_row(header, read_content):
    with pytest.raises(SurefootError, match="two header rows, rows 1 and 2"):
        read_content(header + NUMERIC_ROWS)


def test_read_table_chunks_rejects_group_names_above_duplicate_names(read_content):
    header = "id,first,,,,second,,,\n,x,y,z,w,x,y,z,w\n"
    with pytest.raises(SurefootError, match="two header rows, rows 1 and 2"):
        read_content(header + "1,a,b,c,d,e,f,g,h\n" * 20)


@pytest.mark.slow
@pytest.mark.parametrize("rows_above", [5, 100])
@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("1,2,3,4,5,6", "has more fields"),
        ("1,2", "has fewer fields"),
        ('1,"2,3,4', "opens a quote"),
    ],
)
def test_read_table_chunks_names_ragged_row(row, cause, rows_above, read_content):
    lines = NUMERIC_ROWS.splitlines()
    with pytest.raises(SurefootError, match=f"row {rows_above + 2} {cause}"):
        read_content("\n".join(["a,b,y", *lines[:rows_above], row, *lines]))


@pytest.mark.parametrize("layout", ["```csv\na,b,y\n{}```\n", "a,b,y\n-,,---\n{}"])
def test_read_table_chunks_skips_code_fence_and_header_underline(layout, read_content):
    assert len(read_content(layout.format(NUMERIC_ROWS))) == 100


def test_read_table_chunks_pads_rows_if_file_omits_trailing_empty_fields(read_content):
    table = read_content("a,b,note\n" + "1,2\n3,4,late\n" * 10)
    assert table["note"].tolist() == ["", "late"] * 10


@pytest.mark.parametrize(
    "transform",
    [
        lambda table: table.select(["a"]),
        lambda table: table.slice(3),
        lambda table: table.slice(0, 4),
        lambda table: table.rename_columns(["a", "renamed"]),
    ],
    ids=["column subset", "tail", "head", "renamed"],
)
def test_read_table_chunks_matches_pandas_on_stale_parquet_metadata(transform, tmp_path):
    index = pd.RangeIndex(100, 110, name="id")
    frame = pd.DataFrame({"a": range(10), "group": pd.Categorical(list("xy") * 5)}, index)
    path = tmp_path / "table.parquet"
    pq.write_table(transform(pa.Table.from_pandas(frame)), path)
    expected = pd.read_parquet(path)
    expected = expected.reset_index(drop=expected.index.name is None)
    assert pd.concat(read_table_chunks(path)).to_dict("list") == expected.to_dict("list")
