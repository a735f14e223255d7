"""Whole files, as people and programs save them."""

import gzip
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from evaluation.tables import read_table

pytestmark = pytest.mark.filterwarnings("ignore:.*'NA' counts as a level")

ROLES = {"context": ["age", "city"], "labels": ["offer"], "numeric": ["spend"]}
HEADER = "age,city,offer,spend\n"
ROWS = "31,Zürich,None,1.5\n,NA,NA,0\n47,Oslo,mail,20.25\n"
CLEAN = HEADER + ROWS
EXPECTED = pd.DataFrame(
    {
        "age": [31, np.nan, 47],
        "city": pd.Categorical(["Zürich", "NA", "Oslo"]),
        "offer": pd.Categorical(["None", "NA", "mail"]),
        "spend": [1.5, 0, 20.25],
    }
)
R_TABLE = """\
"age" "city" "offer" "spend"
"1" 31 "Zürich" "None" 1.5
"2" NA "NA" "NA" 0
"4" 47 "Oslo" "mail" 20.25
"""
SPELLINGS = {
    "clean": (CLEAN, {}),
    "semicolons": (CLEAN.replace(",", ";"), {}),
    "decimal commas": (CLEAN.replace(",", ";").replace(".", ","), {}),
    "tabs": (CLEAN.replace(",", "\t"), {}),
    "named tabs": (CLEAN.replace(",", "\t"), {"delimiter": r"\t"}),
    "colons": (CLEAN.replace(",", ":"), {"delimiter": ":"}),
    "byte-order mark": ("\ufeff" + CLEAN, {}),
    "crlf": (CLEAN.replace("\n", "\r\n"), {}),
    "cr": (CLEAN.replace("\n", "\r"), {}),
    "no last newline": (CLEAN.strip(), {}),
    "gzip": (gzip.compress(CLEAN.encode(), mtime=0), {"name": "LOG.CSV.GZ"}),
    "empty rows": ("\n" + CLEAN.replace("\n", "\n\n,,,\n  \n"), {}),
    "title": ('sep=,\n"Spend, by\noffer"\nspend,all\n\n' + CLEAN, {}),
    "skipped title": ('"open\n' + CLEAN, {"skip_rows": 1}),
    "index": (EXPECTED.to_csv(), {}),
    "header case": (" AGE , Ci ty,Offer ,spend\n" + ROWS, {}),
    "padding": (CLEAN.replace(",", ", ").replace("Oslo", '"Oslo"'), {}),
    "decomposed accent": (CLEAN.replace("ü", "u\u0308"), {}),
    "delimiter ends rows": (HEADER + ROWS.replace("\n", ",\n"), {}),
    "delimiter ends header": (HEADER.replace("\n", ",\n") + ROWS, {}),
    "joined files": (CLEAN.replace("47", "\ufeff" + HEADER + "47"), {}),
    "cp1252": (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
    "utf-16": (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
    "footer": (CLEAN + "78,,Total,21.75\n\nExported today\n", {"skip_footer": 2}),
    "R, tabs": (R_TABLE.replace(" ", "\t"), {}),
    "R, spaces": (R_TABLE, {}),
    "R, bare": (R_TABLE.replace('"', ""), {}),
    "R, commas": (R_TABLE.replace(" ", ","), {}),
    "quotes after a space": (
        HEADER.replace("\n", ", note\n") + ROWS.replace("\n", ', "a, b"\n'),
        {},
    ),
    "long cell": (CLEAN.replace("\n", f',"{"long " * 30_000}\n"\n'), {}),
    "feather": (EXPECTED.to_feather, {"name": "log.feather"}),
    "stata": (lambda path: EXPECTED.to_stata(path, version=118), {"name": "log.dta"}),
    "json array": (EXPECTED.to_json(orient="records", indent=2), {"name": "log.json"}),
    "parquet": (EXPECTED.to_parquet, {"name": "log.parquet"}),
    "json lines": (EXPECTED.to_json(orient="records", lines=True), {"name": "log.jsonl"}),
    "xlsx": (lambda path: EXPECTED.to_excel(path, startrow=2), {"name": "log.xlsx"}),
}


@pytest.mark.parametrize(("content", "options"), SPELLINGS.values(), ids=SPELLINGS)
def test_spellings_give_the_clean_result(read, content, options):
    frame = read(content, **ROLES, **options)
    pd.testing.assert_frame_equal(frame, EXPECTED, check_index_type=True)


SIX = HEADER + "".join(f"{20 + i},Oslo,mail,{i}\n" for i in range(1, 7))
BLOCK = "".join(f"30,Oslo,mail,{i}\n" for i in range(1, 21))
REFUSALS = {
    "cp1252": (CLEAN.encode("cp1252"), "Line 2 .*--encoding"),
    "late cp1252": ((SIX + "1,a,b,2\n" * 200 + "1,é,b,2\n").encode("cp1252"), "Line 208 .*--enc"),
    "late short cp1252": ((SIX + "1,a,b,2\n" * 200 + "é\n").encode("cp1252"), "Line 208 .*--enc"),
    "utf-16": (CLEAN.encode("utf-16-le"), "Line 1 .*--encoding"),
    "delimiter": (CLEAN.replace(",", ":"), "Line 1 .*--delimiter"),
    "short row": (HEADER + "1,a,b\n" + ROWS, "Line 2 has 3 cell.* has 4"),
    "long row": (CLEAN.replace("1.5", "1,5"), "Line 2 has 5 cell"),
    "bare decimal commas": (HEADER + "1,a,b,1,5\n2,a,b,2,5\n", "Line 2 has 5 cell"),
    "open quote": (CLEAN.replace("1.5", '"1.5'), "Line 2 opens a quote"),
    "note": (CLEAN + "\nExported\ntoday\n", "Line 6 .*--skip-footer 2"),
    "totals": (CLEAN + ",,Total,21.75\n", "Line 5 .*'Total'.*--skip-footer 1"),
    "sums": (SIX + ",Oslo,Gesamt,21\n", "'spend', line 8: '21' is the sum.*--skip-footer 1"),
    "subtotal": (HEADER + ROWS + ",,mail Total,9\n" + ROWS, "line 5: .*subtotal"),
    "unnamed subtotal": (HEADER + BLOCK + ",,mail,210\n" + BLOCK, "line 22: '210' is the sum"),
    "totals on top": (HEADER + ",,mail,210\n" + BLOCK, "line 2: '210' is the sum.* below"),
    "brackets": (SIX + "1,a,b,(1.08)\n", "'.1.08.' .*minus sign"),
    "dash": (SIX + "1,a,b,-\n", "'-' is not a plain number"),
    "two currencies": (HEADER + "1,a,b,$1\n1,a,b,€2\n", "one unit"),
    "text outcome": (HEADER + "1,a,b,high\n", "'high' is text"),
    "line count": (
        "Title\n\n" + HEADER + '1,"a\nb",c,2\n\n \n' + HEADER + "1,a,c,\n",
        "'spend', line 9: .*bias",
    ),
    "only other cells": ("id," + HEADER + "1,2,a,b,3\n2,,,,\n", "'offer', line 3"),
    "empty": ("", "no header"),
    "header only": (HEADER.strip(), "no rows"),
    "no values": (HEADER + ",a,b,1\n", "'age' holds no values"),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("content", "message"), REFUSALS.values(), ids=REFUSALS)
def test_refusals_are_one_line_that_names_the_place(read, content, message):
    with pytest.raises(ValueError, match=message) as error:
        read(content, **ROLES)
    assert str(error.value).isprintable()


@pytest.mark.parametrize(
    "cells",
    [
        [" $-   ", " $(1,200.50)", " $3.25 "],
        ["$ -", "($1,200.50)", "$3.25"],
        ["-   €", "(1.200,50 €)", "3,25 €"],
    ],
)
def test_accounting_zeros_and_negatives(read, cells):
    text = HEADER + "".join(f'30,Oslo,mail,"{cell}"\n' for cell in cells)
    assert read(text, **ROLES).spend.tolist() == [0, -1200.5, 3.25]
    assert read(text, context=["spend"]).spend.tolist() == [0, -1200.5, 3.25]


def test_a_last_row_that_only_looks_like_totals_can_be_kept(read):
    assert read(SIX + ",,Total,21\n", **ROLES, skip_footer=0).spend.iloc[-1] == 21
    assert len(read("offer,y\nTotal,1\nPartial,2\nTotal,1\n", labels=["offer"])) == 3


def test_line_numbers_hold_across_blocks(read):
    rows = f"{'x' * 1000},1\n\n" * 1500
    with pytest.raises(ValueError, match="line 3003: 'oops'"):
        read(f"note,y\n{rows} \nz,oops\n", numeric=["y"])


@pytest.mark.parametrize(
    "name", ["a.parquet", "a.xlsx", "a.csv.gz", "a.json.gz", "a.dta", "a.feather"]
)
@pytest.mark.parametrize(
    "content", [CLEAN, b"PK\x03\x04cut", gzip.compress(CLEAN.encode(), mtime=0)[:30]]
)
def test_damaged_files_are_named(read, name, content):
    with pytest.raises(ValueError, match=f"Cannot read '{name}'"):
        read(content, name, **ROLES)


def test_paths_that_are_not_files(tmp_path):
    with pytest.raises(ValueError, match="does not exist"):
        read_table(tmp_path / "log.csv", **ROLES)
    with pytest.raises(ValueError, match="not a regular file"):
        read_table(tmp_path, **ROLES)


def test_the_sheet_is_found_by_its_columns_or_asked_for(read):
    def book(**sheets):
        def write(path):
            with pd.ExcelWriter(path) as writer:
                for name, frame in sheets.items():
                    frame.to_excel(writer, sheet_name=name, index=False, startrow=1)

        return write

    notes = pd.DataFrame({"offer": ["see the next sheet"]})
    pd.testing.assert_frame_equal(read(book(a=notes, b=EXPECTED), "x.xlsx", **ROLES), EXPECTED)
    twins = book(may=EXPECTED, june=EXPECTED.assign(spend=[1, None, 2]))
    for sheet, message in [(None, "'may', 'june'.*--sheet"), ("x", "no sheet"), ("june", "row 4")]:
        with pytest.raises(ValueError, match=message):
            read(twins, "x.xlsx", **ROLES, sheet=sheet)


def test_json_lines_keep_digits_and_line_numbers(read):
    text = '{"id": 12345678901234567890123, "y": true}\n\n{"y": "2.5", "id": 7, "x": 1}\n'
    frame = read(text, "log.jsonl", labels=["id"], numeric=["y"], context=["x"])
    assert list(frame.id) == ["12345678901234567890123", "7"]
    np.testing.assert_array_equal(frame[["y", "x"]], [[1, np.nan], [2.5, 1]])
    for line, message in [("{}", "line 4: .*bias"), ("[1]", "Line 4"), ('{"y": [1]}', "nested")]:
        with pytest.raises(ValueError, match=message):
            read(text + line, "log.jsonl", numeric=["y"])


def test_a_json_array_names_the_record_at_fault(read):
    for text, message in [
        ('[{"y": 1}, {}]', "record 2: .*bias"),
        ('[{"y": 1}, 2]', "Record 2 is not a JSON object"),
        ('[{"y": 1},', "Cannot read"),
        ("[]", "no rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            read(text, "log.json", numeric=["y"])


def test_stata_s_value_labels_stand_for_codes_that_measure_nothing(read):
    codes = pd.DataFrame({"arm": [0, 1], "pain": [3, 1], "died": [1, 2], "age": [40, 99]})
    names = {"arm": {0: "placebo", 1: "drug"}, "pain": {1: "mild", 3: "severe"}}
    names |= {"died": {1: "Yes", 2: "No"}, "age": {99: "refused"}}
    roles = {"context": ["age"], "labels": ["arm"], "numeric": ["pain", "died"]}
    with pytest.warns(UserWarning, match="99 is labelled 'refused'.*--missing 99"):
        frame = read(lambda path: codes.to_stata(path, value_labels=names), "log.dta", **roles)
    expected = {"age": [40, 99], "arm": ["placebo", "drug"], "pain": [3, 1], "died": [1, 0]}
    assert frame.to_dict("list") == expected


def test_a_json_key_that_first_appears_late_stays_on_its_row(read):
    frame = read('{"y": 1}\n' * 6000 + '{"y": 1, "x": 4}\n', "log.jsonl", context=["x"])
    assert frame.x.dropna().to_dict() == {6000: 4}


def test_parquet_types_are_kept_whatever_the_text_options(read):
    when = pd.to_datetime(["2024-03-01 12:00+01:00", None])
    table = pa.table(
        {
            "when": when,
            "day": pa.array([0, 1], pa.date32()),
            "zip": pa.array(["10", "20"]).dictionary_encode(),
            "id": [2**62 + 1, 2**62],
            "dose": [1.234, 2.5],
            "price": [Decimal("1.200"), Decimal("3.000")],
            "won": [True, False],
            "gap": [1.0, np.nan],
            "nested": [[1], [2]],
        }
    )

    def parquet(**keywords):
        return read(lambda path: pq.write_table(table, path), "log.parquet", **keywords)

    frame = parquet(
        context=["when", "day", "zip"], labels=["id", "dose"], numeric=["price", "won"], decimal=","
    )
    assert frame.iloc[0].tolist() == [
        *map(pd.Timestamp, ["2024-03-01 12:00+01:00", "1970-01-01 00:00"]),
        *["10", 2**62 + 1, 1.234, 1.2, 1],
    ]
    assert frame.when[0].hour == 12
    assert frame.when.isna().tolist() == [False, True]
    for role in ("labels", "numeric"):
        with pytest.raises(ValueError, match="'gap', row 2"):
            parquet(**{role: ["gap"]})
    with pytest.raises(ValueError, match="'nested' holds 'list"):
        parquet(context=["nested"])
