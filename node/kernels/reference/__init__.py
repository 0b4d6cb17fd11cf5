"""Every operation in plain torch, for any device. Tests hold the other back ends to these."""
