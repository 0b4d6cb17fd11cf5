"""The GPU back end. Only a rank on a GPU imports it."""
