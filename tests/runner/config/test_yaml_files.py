"""Settings are YAML 1.2, and the spellings of YAML 1.1 that the docs show keep their meaning."""

import pytest

from fairveil.core.errors import UserError
from fairveil.runner.config.study import load_study
from fairveil.runner.config.yaml_files import parse_yaml


def test_scalars_follow_yaml_1_2():
    actual = parse_yaml("[NO, on, 1e-2, 010, 1:30, true, 2024-01-31]", "study")
    assert actual == ["NO", "on", 0.01, 10, "1:30", True, "2024-01-31"]


def test_yes_and_no_are_labels_or_switches_as_their_key_needs(tmp_path):
    (path := tmp_path / "s.yaml").write_text(
        "data: {path: t.csv, positive: yes, drop_incomplete: on}\nexplain: no\nresplit: yes\n"
        "method: {kind: laftr, epsilon: 1}\ngrid: {method.private_adversary: [yes, no]}"
    )
    study = load_study(path)
    first, second = study.configurations
    assert (study.file.explain, study.file.resplit) == (False, True)
    assert (first.data.positive, first.data.drop_incomplete) == ("yes", True)
    assert (first.method.privacy.covers_model, second.method.privacy.covers_model) == (True, False)


@pytest.mark.parametrize("text", ["name: 2024-13-01", "a: !!python/name:os.system", b"a: \xff"])
def test_invalid_yaml_names_its_file(text):
    with pytest.raises(UserError, match=r"s\.yaml is not valid YAML"):
        parse_yaml(text, "s.yaml")
