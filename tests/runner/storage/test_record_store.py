from fairveil.runner.storage.record_store import RecordStore


def test_lock_removes_abandoned_files_from_directories_that_are_not_written_again(tmp_path):
    for name in ("records", "figures", "models/trial-0007"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / ".0123456789abcdef.partial").touch()
    with RecordStore(tmp_path).lock():
        assert not list(tmp_path.rglob("*.partial"))
