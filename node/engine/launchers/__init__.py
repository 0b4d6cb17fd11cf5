"""What starts a rank's workers: this machine's kernel, or Ray."""
