"""The command line. Commands import slow libraries on use, so that help and errors are prompt."""
