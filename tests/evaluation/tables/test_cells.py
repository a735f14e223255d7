"""What the cells of one column become, in each role."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

NAN = np.nan
DOSES = "|".join(f"{i}.5" for i in range(30))
quick = settings(
    max_examples=25,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


@pytest.fixture
def column(read):
    """Read cells, given as a|b|c, that start on line 2."""

    def column(role, cells, between=",", **options):
        rows = "".join(f'r{between}"{cell}"\n' for cell in cells.split("|"))
        return read(f"row{between}x\n{rows}", **{role: ["x"]}, **options)["x"]

    return column


@pytest.mark.parametrize("role", ["numeric", "context"])
@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        ("+1| 2.5 |−3|1e-3|.5", {}, [1, 2.5, -3, 0.001, 0.5]),
        ("1.234|5.678", {}, [1.234, 5.678]),
        ("1,234|0,5", {}, [1.234, 0.5]),
        ("1,234|5", {"decimal": ","}, [1.234, 5]),
        ("1,234|5", {"thousands": ","}, [1234, 5]),
        ("1.234|5", {"between": ";", "decimal": "."}, [1.234, 5]),
        ("1.234|5,5", {"between": ";", "thousands": "."}, [1234, 5.5]),
        ("12,34,567.5", {"thousands": ","}, [1234567.5]),
        ("1\u202f234,5 €|2 €", {"thousands": " "}, [1234.5, 2]),
        ("1'234.5", {"thousands": "'"}, [1234.5]),
        ("2,641.91|1,200|5.5", {}, [2641.91, 1200, 5.5]),
        ("5,5|1.200|-2.641,91", {}, [5.5, 1200, -2641.91]),
        ("1,234,567|1,200|950", {}, [1234567, 1200, 950]),
        ("1 234,5|2 345", {}, [1234.5, 2345]),
        ("$1.50|-$2|3", {}, [1.5, -2, 3]),
        ("12.5%|7 %", {}, [0.125, 0.07]),
    ],
)
def test_numbers(column, role, cells, options, expected):
    assert column(role, cells, **options).tolist() == expected


@pytest.mark.parametrize("role", ["numeric", "context"])
@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        ("5|1,234", {}, "line 3: '1,234'.*--decimal ',' or --thousands ','"),
        ("5|1.234", {"between": ";"}, "line 3: '1.234'.*--thousands '.'"),
        ("950|1.200", {}, "line 3: '1.200'.*--thousands '.'"),
        ("0.5|1,234", {}, "line 3: .*--thousands ','"),
        ("1,234.5|1.234,5", {}, "line 3: '1.234,5' is not a plain number"),
        ("1,234.5|0,5", {}, "line 3: '0,5' has another decimal mark"),
        ("1,234.5", {"decimal": ","}, "line 2: '1,234.5'"),
        ("0,5|1.234", {}, "line 3: .*--thousands '.'"),
        ("0.5|2,5", {}, "line 3: .*--decimal"),
        ("1,23", {"thousands": ","}, "line 2: '1,23'"),
        ("1,234,56", {"thousands": ","}, "line 2: '1,234,56'"),
        ("1.5", {"decimal": ","}, "line 2: '1.5'"),
        ("1|2|#DIV/0!", {}, "line 4: '#DIV/0!'"),
        ("1.5|-inf", {}, "line 3: '-inf' is infinite"),
        ("1|1e999", {}, "line 3: .* is infinite"),
        ("$1|€2", {}, "line 2"),
        ("5%|0.5", {}, "line 2"),
        ("<5|7|>90", {}, "line 2: '<5'"),
        ("70 kg|80 kg", {}, "line 2"),
        ("(5)|(6)", {}, "line 2"),
        ("?|?|?|?|1|2", {}, r"line 2: '\?'"),
        ("1|\x1b[31m", {}, r"line 3: '\\x1b"),
    ],
)
def test_doubtful_numbers_are_refused(column, role, cells, options, message):
    with pytest.raises(ValueError, match=message):
        column(role, cells, **options)


def test_a_column_of_bands_alone_is_categories(column):
    bands = ["<=20", "20-50", ">50", "65+"]
    assert column("context", "|".join(bands)).tolist() == bands


def test_another_column_proves_the_decimal_mark(read):
    assert read("x;y\n1,234;0,5\n", numeric=["x", "y"]).x[0] == 1.234
    assert read("x;y\n1.234;0.5\n", numeric=["x", "y"]).x[0] == 1.234
    with pytest.raises(ValueError, match="--thousands"):
        read("x\ty\n1.234\t0,5\n", numeric=["x", "y"])


def test_truth_values_count_as_numbers(column):
    assert column("numeric", "TRUE|false|1|Yes|no").tolist() == [1, 0, 1, 1, 0]


@pytest.mark.parametrize("gap", ["", " ", "NA", "n/a", "nan", "inf", "-999.0"])
@pytest.mark.parametrize("first", ["1", "0.5"])
def test_a_missing_outcome_warns_of_bias(column, first, gap):
    with pytest.raises(ValueError, match=r"'x', line 3: .*dropping such rows can bias"):
        column("numeric", f"{first}|{gap}|2", missing=["-999"])


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        ("None| a ", {}, ["None", "a"]),
        ("10|None|20", {}, ["10", "None", "20"]),
        ("1|inf", {}, ["1", "inf"]),
        ("0|1|NA", {"categorical": ["x"]}, ["0", "1", "NA"]),
        ("1.0|2|1|-3", {}, [1, 2, 1, -3]),
        ("9007199254740993|9007199254740992.0", {}, [2**53 + 1, 2**53]),
        (f"{10**22}|{10**22 + 1}", {}, [str(10**22), str(10**22 + 1)]),
        ("9007199254740993|0.5", {}, ["9007199254740993", "0.5"]),
        ("007|7", {}, ["007", "7"]),
        ("0x1F|31", {}, ["0x1F", "31"]),
        ("2,5|5", {"between": ";"}, [2.5, 5.0]),
        ("1.1|1.10", {"decimal": "."}, [1.1, 1.1]),
        ("1.1|1.10", {"categorical": ["X"]}, ["1.1", "1.10"]),
        ("a|A", {"categorical": ["x"]}, ["a", "A"]),
    ],
)
def test_labels(column, cells, options, expected):
    assert repr(column("labels", cells, **options).tolist()) == repr(expected)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ("a| |b", "line 3: the cell is empty"),
        ("0|1|NA", "line 4: 'NA' is a missing value.*--categorical"),
        ("2.5|.|5", "line 3: '.' is a missing value"),
        ("TRUE|FALSE|NaN", "line 4: 'NaN' is a missing value"),
        ("1|None|0", "line 3: 'None' is a missing value"),
        ("1.1|1.10", "line 3: '1.10'.*--categorical"),
        ("1.23457E+15|7", "line 2: .*rounded"),
        (DOSES + "|n/a", "line 32: 'n/a'.*--categorical"),
        ("mail|none|Mail", "line 4: 'Mail' is nearly 'mail'.*--categorical"),
        ("mail|mail.", "line 3: .* is nearly"),
    ],
)
def test_doubtful_labels_are_refused(column, cells, message):
    with pytest.raises(ValueError, match=message):
        column("labels", cells)


def test_na_among_labels_of_text_is_a_level_with_a_note(column):
    with pytest.warns(UserWarning, match="line 3: 'NA' counts as a level"):
        assert column("labels", "EU|NA").tolist() == ["EU", "NA"]


@quick
@given(
    st.lists(st.integers(-(10**12), 10**12), min_size=1, max_size=5), st.sampled_from([",.", ".,"])
)
def test_grouped_amounts_need_no_flag(column, cents, marks):
    cells = "|".join(f"{cent / 100:,.2f}" for cent in cents).translate(str.maketrans(",.", marks))
    assert column("numeric", cells, skip_footer=0).tolist() == [cent / 100 for cent in cents]


def test_a_policy_of_numbers_stays_comparable_with_actions_of_text(read):
    frame = read("a,p,user\n10,10,1\nnone,20,2\n20,10,3\n", labels=["a", "p", "user"])
    assert frame.iloc[0].tolist() == ["10", "10", 1]


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        ("1||n/a|NaN|2.5", {}, [1, NAN, NAN, NAN, 2.5]),
        ("1|?|-999.0", {"missing": ["?", "-999"]}, [1, NAN, NAN]),
        ("1.5|inf", {"missing": ["inf"]}, [1.5, NAN]),
        ("1,5|99,9", {"missing": ["99,9"]}, [1.5, NAN]),
        ("True|FALSE", {}, [True, False]),
        ("yes||no", {}, pd.array([True, None, False])),
        ("NA||EU|?", {"missing": ["?"]}, pd.Categorical(["NA", None, "EU", None])),
        ("60 - 69|90+|1) $0 - $9", {}, pd.Categorical(["60 - 69", "90+", "1) $0 - $9"])),
        ("02134|3+", {"categorical": ["x"]}, pd.Categorical(["02134", "3+"])),
    ],
)
def test_context(column, cells, options, expected):
    pd.testing.assert_series_equal(
        column("context", cells, **options), pd.Series(expected, name="x")
    )


def test_categorical_must_name_a_column_that_is_read(column):
    with pytest.raises(ValueError, match="--categorical 'y'"):
        column("context", "1", categorical=["y"])


@pytest.mark.parametrize(
    ("cells", "date_format"),
    [
        ("2024-05-02||2024-06-13", None),
        ("2024-05-02T00:00:00.0+00:00|NA|2024-06-13 00:00Z", None),
        ("2024/05/02||2024/6/13", "%d/%m/%Y"),
        ("02.05.2024||13.06.2024", None),
        ("5/2/2024||6/13/2024", None),
        ("May 2, 2024||Jun 13, 2024", None),
        ("02/05/24||13/06/24", "%d/%m/%y"),
        ("20240502||20240613", "%Y%m%d"),
    ],
)
def test_dates(column, cells, date_format):
    expected = np.array(["2024-05-02", "NaT", "2024-06-13"], "datetime64[us]")
    np.testing.assert_array_equal(column("context", cells, date_format=date_format), expected)


def test_each_date_keeps_its_offset(column):
    first, gap, last = column("context", "2024-05-02T02:00:00.0+02:00|NA|2024-06-13 00:00Z")
    assert first.isoformat() == "2024-05-02T02:00:00+02:00" and pd.isna(gap)
    assert last.isoformat() == "2024-06-13T00:00:00+00:00"


@pytest.mark.parametrize(
    ("cells", "date_format", "message"),
    [
        ("01/01/2024|01/02/2024", None, "line 3: '01/02/2024'.*--date-format '%d/%m/%Y' or"),
        ("02/05/24", None, "line 2: .*--date-format"),
        ("2024-01-01|2024-02-30", None, "line 3: '2024-02-30'"),
        ("2024-01-01|soon", None, "line 3: 'soon'.*--missing"),
        ("13/02/2024", "%m/%d/%Y", "line 2: .*--date-format"),
        ("13/02/2024", "%Q", "not a valid format"),
        ("13/02/2024", "%d/%d/%Y", "not a valid format"),
    ],
)
def test_doubtful_dates_are_refused(column, cells, date_format, message):
    with pytest.raises(ValueError, match=message):
        column("context", cells, date_format=date_format)


def test_a_date_format_leaves_other_numbers_alone(column):
    assert column("context", "1.5|2", date_format="%Y%m%d").tolist() == [1.5, 2]


@quick
@given(st.lists(st.floats(-1e300, 1e300), min_size=1, max_size=5), st.sampled_from(".,"))
def test_floats_come_back_to_the_last_bit(column, values, decimal):
    cells = "|".join(repr(value).replace(".", decimal) for value in values)
    assert column("numeric", cells, decimal=decimal).tolist() == values


@quick
@given(st.lists(st.text("0179", min_size=1, max_size=24), min_size=1, max_size=5))
def test_ids_keep_every_digit(column, ids):
    assert list(map(str, column("labels", "|".join(ids)))) == ids


@pytest.mark.parametrize("between", [",", "\t", ";"])
def test_a_list_in_another_column_does_not_prove_a_decimal_comma(read, between):
    text = 'channels|spend\n"1,2"|"1,334"\n1|975\n'.replace("|", between)
    with pytest.raises(ValueError, match="'1,334' can be read in two ways"):
        read(text, context=["channels"], numeric=["spend"])
    options = {"categorical": ["channels"], "thousands": ","}
    assert read(text, context=["channels"], numeric=["spend"], **options).spend.tolist() == [
        1334,
        975,
    ]


def test_zero_with_a_sign_is_the_same_dose(read):
    assert read("d\n-0.0\n0.0\n0.5\n", labels=["d"]).d.tolist() == [0, 0, 0.5]
