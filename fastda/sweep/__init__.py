"""Sweeps: grids of methods, tasks and seeds, executed on Ray Tune and summarised in a table."""
