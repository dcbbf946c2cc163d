"""Infer a column's kind from its name. Names are public, so these rules also apply under ε."""

import re

_KEY_WORDS = {"id", "uuid", "unnamed"}
_KEY_NAMES = {"index", "row", "row number", "no", "nr"}
_CODE_WORDS = {"code", "zip", "zipcode", "postcode"}
_PERSON = (
    "(person|patient|pat|subject|subj|customer|cust|client|member|user|employee|emp|student|pupil|"
    "applicant|borrower|respondent|participant|individual|worker|candidate|defendant)"
)
_NUMBER = "(id|uuid|key|nbr|no|nr|num|number|code)"
_SUBJECT_PATTERN = rf"(.* )?{_PERSON} ?{_NUMBER}|(id|uuid) ?(of )?{_PERSON}|id|pid|mrn|ssn"


def is_code_name(name: str) -> bool:
    """Return whether `name`, such as `branch_id` or `ZipCode`, marks its numbers as codes."""
    return is_row_key_name(name) or bool(_CODE_WORDS & set(split_words(name)[-1:]))


def is_row_key_name(name: str) -> bool:
    """Return whether `name`, such as `loan_id` or `row`, suggests a row identifier."""
    words = split_words(name)
    has_key_word = bool(_KEY_WORDS & set(words[-1:])) or (words[:1] == ["id"] and len(words) == 2)
    return has_key_word or " ".join(words) in _KEY_NAMES or is_subject_name(name)


def is_subject_name(name: str) -> bool:
    """Return whether `name`, such as `patient_nbr` or `id_student`, suggests a person's ID."""
    return bool(re.fullmatch(_SUBJECT_PATTERN, " ".join(split_words(name))))


def split_words(name: str) -> list[str]:
    """Split a name in any of snake, kebab and camel case into lowercase words."""
    return re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
