import gzip
import io
import re

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
import xlwt
from hypothesis import given
from hypothesis import strategies as st

from surefoot.data.table import TableData
from surefoot.errors import SurefootError
from surefoot.tabular import labeled_table, table
from surefoot.tabular.parsing.conventions import ParsingConventions
from surefoot.tabular.parsing.numbers import infer_unit, parse_numbers
from surefoot.tabular.readers import table_files


def prepare_data(path, **options):
    return TableData(path.parent, path, "price", **options).prepare_and_setup()


def to_csv(houses, **options):
    return houses.to_csv(index=False, **options)


def write_to_bytes(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


FILE_VARIANTS = {
    "bom.csv": lambda frame: to_csv(frame).encode("utf-8-sig"),
    "windows.csv": lambda frame: to_csv(frame, lineterminator="\r\n").encode("cp1252"),
    "old mac.csv": lambda frame: to_csv(frame, lineterminator="\r"),
    "unicode text.txt": lambda frame: to_csv(frame, sep="\t").encode("utf-16"),
    "semicolons.csv": lambda frame: to_csv(frame, sep=";", decimal=","),
    "quoted decimal commas.csv": lambda frame: to_csv(frame, decimal=","),
    "title.csv": lambda frame: "Sales, 2024\nFrom the office\n\n" + to_csv(frame),
    "padded title.csv": lambda frame: "Sales,,,,,,\n,,,,,,\n" + to_csv(frame),
    "empty rows.csv": lambda frame: to_csv(frame).replace("\nH1", "\n\n,,,,,,\nH1") + "\n\n",
    "trailing separators.csv": lambda frame: to_csv(frame).replace("\n", ",,\n"),
    "footnote.csv": lambda frame: to_csv(frame) + "\nSource: the land registry\n",
    "spaces.csv": lambda frame: to_csv(frame).replace(",", " , "),
    "names.csv": lambda frame: to_csv(frame.rename(columns=lambda name: f" {name.upper()} ")),
    "na.csv": lambda frame: to_csv(frame, na_rep="#N/A"),
    "thousands.csv": lambda frame: to_csv(frame.assign(price=frame.price.map("${:,.1f}".format))),
    "european dates.csv": lambda frame: to_csv(frame, date_format="%d.%m.%Y"),
    "american dates.csv": lambda frame: to_csv(frame, date_format="%m/%d/%y"),
    "named months.csv": lambda frame: to_csv(frame, date_format="%d %b %Y"),
    "long dates.csv": lambda frame: to_csv(frame, date_format="%B %d, %Y"),
    "maison (été) [1].XLSX": lambda frame: write_to_bytes(
        lambda buffer: frame.to_excel(buffer, index=False, startrow=2, engine="openpyxl")
    ),
    "compressed.csv.gz": lambda frame: gzip.compress(to_csv(frame, sep=";").encode("cp1252")),
    "records.jsonl": lambda frame: frame.to_json(orient="records", lines=True, date_format="iso"),
    "space separated.txt": lambda frame: to_csv(frame, sep=" ", na_rep="NA"),
    "separator directive.csv": lambda frame: "sep=|\n" + to_csv(frame, sep="|"),
    "units.csv": lambda frame: to_csv(frame.assign(area=frame.area.map("{} m²".format, "ignore"))),
    "rupees.csv": lambda frame: to_csv(frame.assign(price=frame.price.map("₹{}".format))),
    "dollars.csv": lambda frame: to_csv(frame.assign(price=frame.price.map("USD {}".format))),
    "uppercase category.csv": lambda frame: to_csv(frame).replace("centre", "CENTRE.", 9),
    "typed.parquet": lambda frame: write_to_bytes(frame.to_parquet),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FILE_VARIANTS)
def test_table_data_reads_file_variant_like_clean_csv(name, houses, houses_file, tmp_path):
    content = FILE_VARIANTS[name](houses)
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    expected = prepare_data(houses_file)
    actual = prepare_data(tmp_path / name)
    torch.testing.assert_close(actual.inputs, expected.inputs)
    assert np.array_equal(actual.targets, expected.targets, equal_nan=True)
    expected_categories = expected.preprocessor.dense_encoders[2].categories
    assert actual.preprocessor.dense_encoders[2].categories == expected_categories
    assert [row_id.strip() for row_id in actual.display_ids] == expected.display_ids.tolist()


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["1,234.5", "(2)", "−3", "1e3", "none"], [1234.5, -2, -3, 1000, np.nan]),
        (["5 %", "(2.5%)", "0"], [0.05, -0.025, 0]),
        (["₹1,23,456", "-₹5.50"], [123456, -5.5]),
        (["1'234.5", "12"], [1234.5, 12]),
        (["2,5 kg", "1.200 kg"], [2.5, 1200]),
        (["19:30", "7:45 PM", "12:15 am"], [19.5, 19.75, 0.25]),
        (["01.30.00", "23.00.36"], [1.5, 23.01]),
        (["1.234,5", "1.234", "1 234 567", "€ ,5"], [1234.5, 1234, 1234567, 0.5]),
        (["0,123", "1,234"], [0.123, 1.234]),
        (["1.234", "12"], [1.234, 12]),
        (["1,234,567", "1,234"], [1234567, 1234]),
    ],
)
def test_parse_numbers_reads_locale_formats_and_units(texts, expected):
    frame = pd.DataFrame({"x": texts})
    decimal = ParsingConventions().infer_from(frame).decimal
    values = parse_numbers(frame.x, decimal, infer_unit(frame.x))
    assert values == pytest.approx(expected, nan_ok=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_content", "message"),
    [
        (
            lambda frame: to_csv(
                frame.assign(area=frame.area.astype(object).mask(frame.index == 5, "ask"))
            ),
            "Row 7, column 'area': 'ask' is not a number",
        ),
        (
            lambda frame: to_csv(frame.assign(area=frame.price.map("{}-".format))),
            "Row 2, column 'area'",
        ),
        (
            lambda frame: to_csv(frame.assign(rooms=[*frame.rooms[:-1], "3o"])),
            "Row 301, column 'rooms'",
        ),
        (
            lambda frame: to_csv(frame.assign(area=["7", *map("{}%".format, frame.index[1:])])),
            "Row 2.*'7' has a different unit",
        ),
        (
            lambda frame: to_csv(
                frame.assign(area=[f"{i} {'kg' if i else 'lb'}" for i in frame.index])
            ),
            "'0 lb' has a different unit",
        ),
        (
            lambda frame: to_csv(
                frame.assign(area=[f"{'$' if i else '€'}{i}.5" for i in frame.index])
            ),
            "'€0.5' has a different unit",
        ),
        (
            lambda frame: to_csv(frame.assign(sold=[*frame.sold[:-1], "soon"])),
            "Row 301.*'soon' is not a date",
        ),
        (
            lambda frame: to_csv(frame.assign(sold=["2020-01-01 10:00Z", *frame.sold[1:]])),
            "Row 2.*time zone",
        ),
        (lambda frame: to_csv(frame[["area", "district", "price"]], header=False), "no header"),
        (
            lambda frame: to_csv(frame).replace("H200", '"H200').replace("H209,", 'H209,"'),
            "row 202 opens",
        ),
        (lambda frame: to_csv(frame, sep=" "), "row 51 has too few fields"),
        (
            lambda frame: to_csv(frame.assign(site=["a"] * 200 + ["DITTO"] * 100)).replace(
                "DITTO", '"'
            ),
            "row 202 opens a quote",
        ),
        (
            lambda frame: ",".join(map("c{}".format, range(20_000))) + "\n" + "1," * 20_000,
            "20,001 columns",
        ),
        (
            lambda frame: to_csv(frame[["rooms"]].assign(price=[f"1,{i:03}" for i in frame.index])),
            "ambiguous decimal separator.*dataset.decimal",
        ),
        (
            lambda frame: to_csv(
                frame[["rooms"]].assign(price=[f"1.{i:03}" for i in frame.index]), sep=";"
            ),
            "ambiguous decimal separator",
        ),
        (
            lambda frame: to_csv(frame.assign(sold=[f"0{1 + i % 9}/02/2024" for i in frame.index])),
            "ambiguous day and month order.*day_first",
        ),
        (
            lambda frame: to_csv(
                frame.assign(sold=["13/02/2024", "02/14/2024", "15/02/2024"] * 100)
            ),
            "different day and month order",
        ),
        (
            lambda frame: to_csv(frame.assign(area=frame.area.mask(frame.index == 0, np.inf))),
            "Row 2, column 'area'",
        ),
        (lambda frame: to_csv(frame) + "H9,1,2,x,y,z,w,extra\n", "row 302 has more fields"),
        (lambda frame: to_csv(frame.rename(columns={"rooms": "Area"})), "2 columns named 'area'"),
        (
            lambda frame: to_csv(frame.drop(columns="price")),
            "no column 'price'. Choose from: house id, area",
        ),
        (
            lambda frame: to_csv(frame.assign(price=["Yes", "yes", "no"] * 100)),
            "both 'Yes' and 'yes'",
        ),
        (lambda frame: to_csv(frame.assign(price=frame["house id"])), "300 classes in 300 rows"),
        (lambda frame: to_csv(frame.assign(price=1)), "nothing to learn"),
        (
            lambda frame: to_csv(frame) + f",,,,,,{frame.price.sum():.0f}\n",
            "Row 302 contains totals",
        ),
        (lambda frame: to_csv(frame.head(5)), "Only 5 rows"),
        (lambda frame: to_csv(frame.head(0)), "no rows"),
        (lambda frame: "", "empty"),
    ],
)
def test_table_data_rejects_invalid_file_and_names_cause(make_content, message, houses, tmp_path):
    path = tmp_path / "houses.csv"
    path.write_text(make_content(houses), encoding="utf-8")
    with pytest.raises(SurefootError, match=message):
        prepare_data(path)


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_read_table_decodes_non_ascii_character_at_end_of_long_file(encoding, tmp_path):
    path = tmp_path / "long.csv"
    path.write_text("a,b\n" + "ascii,1\n" * 200_000 + "Zürich,2\n", encoding)
    assert labeled_table.read_table(path, None).a.iloc[-1] == "Zürich"


def test_table_data_rejects_invalid_workbook_with_hint(tmp_path):
    path = tmp_path / "book.xlsx"
    path.write_text("a,price")
    with pytest.raises(SurefootError, match="Save it again"):
        prepare_data(path)


@pytest.mark.slow
def test_table_data_requires_sheet_name_if_workbook_has_two_sheets(houses, tmp_path):
    path = tmp_path / "book.xlsx"
    with pd.ExcelWriter(path) as writer:
        houses.head(50).to_excel(writer, sheet_name="old", index=False)
        houses.to_excel(writer, sheet_name="new", index=False)
    with pytest.raises(SurefootError, match=re.escape("['old', 'new']")):
        prepare_data(path)
    assert len(prepare_data(path, sheet="new").source_indices) == 300


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "limit"),
    [
        (labeled_table, "MAX_ROWS"),
        (table_files, "MAX_BYTES"),
        (table, "MAX_VALUES"),
        (table_files, "MAX_COLUMNS"),
    ],
)
def test_table_data_enforces_size_limits(module, limit, houses_file, monkeypatch):
    monkeypatch.setattr(module, limit, 5)
    with pytest.raises(SurefootError, match="limit"):
        prepare_data(houses_file)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "expected_rows"),
    [
        (
            'x,site\n1,a\n2,"\n3,b\n4,"\n5,c\n',
            [["1", "a"], ["2", '"'], ["3", "b"], ["4", '"'], ["5", "c"]],
        ),
        ('x\tsite\n1\t"open\n2\tb\n3\tc\n', [["1", '"open'], ["2", "b"], ["3", "c"]]),
        ('x,site\n1,"two\nlines"\n2,"a, b"\n', [["1", "two\nlines"], ["2", "a, b"]]),
        ("   x  site\n 1.5     a\n10.5     b\n", [["1.5", "a"], ["10.5", "b"]]),
        (
            "x,site\n1,New York City\n2,Rio de Janeiro\n",
            [["1", "New York City"], ["2", "Rio de Janeiro"]],
        ),
        ('x|site\n1|"a, b, c\nd, e, f\ng, h, i"\n', [["1", "a, b, c\nd, e, f\ng, h, i"]]),
        ("x;site\n1,5;2,5\n", [["1,5", "2,5"]]),
        (
            "site\n2020-01-01 10:00\n2020-01-02 11:00\n",
            [["2020-01-01 10:00"], ["2020-01-02 11:00"]],
        ),
        (",x,site\n0,1,a\n1,2,b\n", [["0", "1", "a"], ["1", "2", "b"]]),
        ("2019,2020,site\n5,6,a\n", [["5", "6", "a"]]),
    ],
)
def test_read_table_infers_dialect_and_returns_all_rows(content, expected_rows, tmp_path):
    path = tmp_path / "table.csv"
    path.write_text(content)
    frame = labeled_table.read_table(path, None)
    assert frame.columns[-1] == "site"
    assert frame.to_numpy().tolist() == expected_rows


@pytest.mark.slow
def test_read_table_ignores_whitespace_far_below_worksheet_table(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active["B3"] = "x"
    workbook.active["B4"] = 7
    workbook.active["D200000"] = " "
    workbook.save(tmp_path / "book.xlsx")
    assert labeled_table.read_table(tmp_path / "book.xlsx", None).x.to_dict() == {4: 7}


def test_read_table_reads_xls_workbook(tmp_path):
    workbook = xlwt.Workbook()
    sheet = workbook.add_sheet("sales")
    for row_index, value in enumerate(["x", 1.5, 2]):
        sheet.write(row_index, 0, value)
    workbook.save(tmp_path / "book.xls")
    assert labeled_table.read_table(tmp_path / "book.xls", None).x.tolist() == [1.5, 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    "ids", [pd.RangeIndex(5, 305), pd.Index(2**60 + 3 * np.arange(300))], ids=["range", "large"]
)
def test_table_data_uses_parquet_index_as_row_ids(ids, houses, tmp_path, monkeypatch):
    monkeypatch.setattr(table_files, "CHUNK_ROWS", 70)
    frame = houses[["area", "price"]].assign(nested=[[i % 2, 1] for i in houses.index])
    path = tmp_path / "houses.parquet"
    frame.set_axis(ids.rename("id")).to_parquet(path)
    data = prepare_data(path)
    assert data.display_ids.tolist() == ids.tolist()
    assert data.read().groups.id.is_unique


@pytest.mark.slow
@given(st.lists(st.text("0123456789.,e+-", max_size=6) | st.just("NA"), min_size=1, max_size=4))
def test_parse_numbers_fast_path_matches_general_parser(texts):
    def parse_or_return_error(dtype):
        try:
            return parse_numbers(pd.Series(texts, dtype=dtype), ".")
        except SurefootError as error:
            return str(error)

    # Only a string dtype takes the fast path.
    np.testing.assert_array_equal(parse_or_return_error(str), parse_or_return_error(object))
