"""The operations of a text step, with three back ends: CPU, GPU, and the reference in plain torch."""
