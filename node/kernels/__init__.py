"""The operations that models compute with, in three back ends: CPU, GPU, and the reference in plain torch."""
