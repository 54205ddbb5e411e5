"""The numerical self-test that precedes the first step of each phase on a GPU."""
