"""Tests that drive the real dispatcher and schedulers one event at a time, on a virtual clock."""
