"""Files of Stata, SPSS and SAS."""

from functools import partial

import numpy as np
import pandas as pd
import pyreadstat
import pytest

TABLE = pd.DataFrame(
    {
        "age": [31, np.nan, 47],
        "joined": pd.to_datetime(["2024-03-01", "2024-03-02", None]).as_unit("us"),
        "offer": ["none", "mail", "mail"],
        "spend": [1.5, 0, 20.25],
    }
)
ROLES = {"context": ["age", "joined"], "labels": ["offer"], "numeric": ["spend"]}
WRITERS = {
    "log.sav": pyreadstat.write_sav,
    "LOG.ZSAV": partial(pyreadstat.write_sav, compress=True),
    "log.por": pyreadstat.write_por,
    "log.xpt": pyreadstat.write_xport,
}
if hasattr(pyreadstat, "write_sas7bdat"):
    WRITERS["log.sas7bdat"] = pyreadstat.write_sas7bdat


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_table_and_a_cut_file_is_refused(read, name, tmp_path):
    frame = read(partial(WRITERS[name], TABLE), name, **ROLES)
    pd.testing.assert_frame_equal(frame, TABLE.astype({"offer": "category"}))
    with pytest.raises(ValueError, match=f"Cannot read '{name}'"):
        read((tmp_path / name).read_bytes()[:-90], name, **ROLES)


def test_spss_labels_stand_for_codes_and_its_missing_codes_are_gaps(read):
    codes = pd.DataFrame({"arm": [0, 1], "sex": ["f", "m"], "died": [1, 2], "age": [40, 99]})
    labels = {"arm": {0: "placebo", 1: "drug"}, "sex": {"f": "female", "m": "male"}}
    labels |= {"died": {1: "Yes", 2: "No"}, "age": {99: "refused"}}
    write = partial(
        pyreadstat.write_sav, codes, variable_value_labels=labels, missing_ranges={"age": [99]}
    )
    frame = read(write, "log.sav", context=["age", "sex"], labels=["arm"], numeric=["died"])
    assert frame.pop("age").tolist() == pytest.approx([40, np.nan], nan_ok=True)
    expected = {"sex": ["female", "male"], "arm": ["placebo", "drug"], "died": [1, 0]}
    assert frame.to_dict("list") == expected


@pytest.mark.parametrize("name", ["log.dta", "log.dta.gz", "log.sav"])
def test_two_codes_under_one_label_stay_two_levels(read, name):
    codes = pd.DataFrame({"site": [1, 2, 3], "arm": [0, 1, 1], "died": [1, 2, 3]})
    labels = {
        "site": {1: "General", 2: "General", 3: "Royal"},
        "arm": {0: "placebo", 1: "drug", 2: "drug"},  # no row has the second code
        "died": {1: "yes", 2: "yes", 3: "no"},
    }
    write = partial(codes.to_stata, value_labels=labels)
    if name == "log.sav":
        write = partial(pyreadstat.write_sav, codes, variable_value_labels=labels)
    with pytest.warns(UserWarning, match="'site' has several codes under one label") as notes:
        frame = read(write, name, context=["site"], labels=["arm"], numeric=["died"])
    assert len(notes) == 1
    assert frame.to_dict("list") == {
        "site": ["General (1)", "General (2)", "Royal"],
        "arm": ["placebo", "drug", "drug"],
        "died": [1, 1, 0],
    }
