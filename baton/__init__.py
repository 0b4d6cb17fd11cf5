"""The command line, and a virtual cluster for tests."""
