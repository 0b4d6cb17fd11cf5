"""Ranks of several workers. Nothing here is imported by a rank that has one."""
