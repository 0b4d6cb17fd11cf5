"""Starts a rank's workers, as local processes or as Ray actors."""
