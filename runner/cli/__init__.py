"""The command line. Commands import slow libraries on use, so help and errors appear quickly."""
