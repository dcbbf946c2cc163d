"""The terms that a report defines."""

# Each entry has a term, the regular expression that finds it, and its definition for two labels.
# A task's `TaskWording.definitions` replace these. A term whose definition is None is not shown.
TERMS: list[tuple[str, str, str | None]] = [
    ("points", r"\d[ -]point", "percentage points, so 20% and 25% are 5 points apart"),
    (
        "validation rows",
        "validation rows",
        "held out from training, to choose thresholds and models",
    ),
    ("test rows", "test rows", "held out from training and from every choice"),
    (
        "differential privacy",
        "differential(ly)? priva",
        "adding noise, so that what is published hardly depends on any one person",
    ),
    (
        "ε (epsilon)",
        "ε|epsilon",
        "one person's data changes the odds of any output by at most a factor of exp(ε). Smaller "
        "is more private",
    ),
    ("key holder", "key holder", "the party that runs the study, and has the key that decrypts"),
    ("workers", "workers", "the processes that compute on encrypted rows, without that key"),
    ("ciphertexts", "ciphertext", "encrypted values"),
    ("δ (delta)", "δ", "the small probability that this bound is allowed to fail"),
    (
        "CKKS",
        "CKKS",
        "encryption that can be computed on without the key. IND-CPA means that ciphertexts "
        "reveal nothing to whoever lacks it",
    ),
    ("laftr", "laftr|LAFTR", "a neural network that can be trained to hide the group"),
    ("boosting", "boosting", "gradient-boosted trees, trained on plain rows"),
    ("logistic", r"\blogistic\b", "logistic regression, with no fairness and no privacy"),
    ("existing", r"\bexisting\b(?! model)", "your own model, from its column in the table"),
    (
        "fairness_weight",
        "fairness_weight|λ",
        "how strongly training penalizes a gap between groups; also written λ",
    ),
    ("max_gap", "max_gap", "the largest gap between groups that the study allowed"),
    ("min_ratio", "min_ratio", "the least ratio of selection rates that the study allowed"),
    (
        "positive_rate",
        "positive_rate|selection rate",
        "the selection rate: the fraction who get the positive decision",
    ),
    (
        "dp_gap",
        "dp_gap|ΔDP",
        "the demographic-parity gap, unrelated to differential privacy: the highest selection "
        "rate among the groups less the lowest",
    ),
    (
        "selection_rate_ratio",
        "selection_rate_ratio",
        "the lowest selection rate among the groups over the highest",
    ),
    ("four-fifths rule", "four-fifths", "no group's selection rate is under 0.8 of another's"),
    (
        "tpr",
        r"\btpr",
        "the fraction of truly positive rows that get the positive decision. tpr_gap is its "
        "range among the groups",
    ),
    (
        "fpr",
        r"\bfpr",
        "the fraction of truly negative rows that get the positive decision. fpr_gap is its range",
    ),
    (
        "eo_gap",
        "eo_gap|ΔEOD",
        "the equalized-odds gap: the larger of the gaps in true- and false-positive rates. "
        "eo_gap_sum, or ΔEOD, is their sum",
    ),
    (
        "balanced accuracy",
        "balanced.accuracy",
        "the mean of the accuracies on the two labels. Guessing gives 0.5",
    ),
    ("majority_accuracy", "majority_accuracy", "that of always giving the commoner label"),
    ("precision", "precision", "the fraction of positive decisions that are right"),
    (
        "AUC",
        r"\bauc\b|AUC",
        "the chance that a positive row has a higher score than a negative one. Guessing gives 0.5",
    ),
    (
        "calibration_error",
        "calibration_error",
        "how far scores are from true probabilities, on average over ten bins",
    ),
    (
        "leak_auc",
        "leak_auc",
        "how well the group can be read from the model's inner representation; 0.5 is chance",
    ),
    ("epsilon_spent", "epsilon_spent", "the ε of one model alone, before it is compared with any"),
    ("probe", r"\bprobe_", "a logistic regression on the model's inner representation"),
    (
        "collapsed",
        "collapsed",
        "nearly everyone gets one decision, so the gaps are small because the model is useless",
    ),
    ("class rate", "class rate", None),
    ("recall", "recall", None),
    ("tpr_gap", "tpr_gap", None),
    ("R²", r"R²|\br2\b", None),
    *((name, rf"\b{name}\b", None) for name in ("rmse", "mae", "mean_gap", "mean_error")),
]
