"""Expressions for the sensitive attribute, and the merging of its values."""

import pandas as pd
import pytest

from fairveil.tasks.splits.roles import cross_group_mappings


@pytest.mark.parametrize("sensitive", [["sex", "race"], "sex × race", "sex×race"])
def test_one_attribute_is_merged_in_each_spelling_of_a_crossing(sensitive):
    table = pd.DataFrame({"sex": list("FMFM"), "race": list("abcc")})
    actual = cross_group_mappings(table, sensitive, {"race": {"x": ["a"], "y": ["*"]}}, "t")
    assert actual == {"F × x": ("F × a",), "F × y": ("F × c",), "M × y": ("M × b", "M × c")}
