"""Load data and run single trials in this process, without Ray."""

from fairveil.models.ckks.layout import get_batch_sizes
from fairveil.models.encrypted.config import EncryptedConfig
from fairveil.models.quadratic.aggregator import create_plaintext_aggregator
from fairveil.tasks.config import DataConfig
from fairveil.tasks.methods import create_method
from fairveil.tasks.plugins import PluginLoader
from fairveil.tasks.splits.encoded import encode_splits, fit_training_schema
from fairveil.tasks.splits.partition import partition_rows
from fairveil.tasks.splits.table import load_labeled_table
from fairveil.tasks.trial import TrialOptions, run_trial


def derive_splits(table, partition):
    return encode_splits(table, partition, fit_training_schema(table, partition))


def load_splits(dataset=None, **settings):
    """With one feature a column by default, so that a declared schema also serves under ε."""
    data = DataConfig(dataset=dataset, **{"segments": 1} | settings)
    table = load_labeled_table(data)
    return derive_splits(table, partition_rows(table, data, 0))


def run_method(splits, kind, options=None, **settings):
    method = create_method({"kind": kind, **settings}, PluginLoader())
    return run_trial(method, splits, options or TrialOptions())


def create_aggregator(splits, **settings):
    batch_count = EncryptedConfig(**settings).get_batch_count(len(splits.train))
    return create_plaintext_aggregator(
        splits.train, splits.schema, get_batch_sizes(len(splits.train), batch_count)
    )
