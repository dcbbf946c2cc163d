"""The steps before a run: drafting a study, and checking it."""
