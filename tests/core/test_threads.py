from fairveil.core.errors import format_key, name_estimator_arguments
from fairveil.core.system.threads import MIN_ROW_COUNT, map_in_threads


def test_message_from_a_thread_names_the_arguments_of_an_estimator():
    names = ["decimal"] * 20
    with name_estimator_arguments():
        assert map_in_threads(format_key, names, row_count=MIN_ROW_COUNT) == names
