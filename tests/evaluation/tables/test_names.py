import subprocess
import sys

import pytest

from evaluation.tables import ReadOptions, match_columns


def test_case_and_spaces_are_ignored_unless_a_name_matches_exactly():
    assert match_columns(["zipcode", "Age"], [" Zip\xa0Code ", "age", "Age"]) == {
        "zipcode": " Zip\xa0Code ",
        "Age": "Age",
    }


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        ("spnd", "Did you mean 'spend'"),
        ("zzz", "The columns are: 'spend'"),
        ("offer", "2 columns are named 'offer'"),
        ("AGE", "2 columns are named 'AGE'"),
    ],
)
def test_unknown_and_doubled_names_are_refused(wanted, message):
    with pytest.raises(ValueError, match=message):
        match_columns([wanted], ["spend", "offer", "offer", "age", "Age"])


def test_only_a_requested_duplicate_matters(read):
    assert read("x,x,Y\n1,2,3\n", numeric=["y"]).to_dict("list") == {"y": [3]}
    with pytest.raises(ValueError, match="2 columns are named 'x'"):
        read("x,x,Y\n1,2,3\n", numeric=["x"])


def test_prefixes_keep_the_rest_of_the_name(read):
    frame = read("y,P_No E-Mail,P_NA\n1,0.25,0.75\n", prefixes=["p_"])
    assert frame.to_dict("list") == {"p_No E-Mail": [0.25], "p_NA": [0.75]}
    with pytest.raises(ValueError, match="No column starts with 'q_'"):
        read("y,p_a\n1,1\n", prefixes=["q_"])
    with pytest.raises(ValueError, match="2 columns are named 'p_a'"):
        read("p_a,p_a\n1,1\n", prefixes=["p_"])


@pytest.mark.parametrize(
    "options",
    [
        {"encoding": "ansii"},
        {"delimiter": "::"},
        {"decimal": "x"},
        {"thousands": "x"},
        {"decimal": ",", "thousands": ","},
        {"skip_rows": -1},
    ],
)
def test_bad_options_name_their_flag(options):
    with pytest.raises(ValueError, match="--" + next(iter(options)).replace("_", "-")):
        ReadOptions(**options)


def test_options_and_names_load_no_table_library():
    code = (
        "import sys; from evaluation.tables import ReadOptions, match_columns;"
        "print({'pandas', 'numpy', 'pyarrow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
