"""The operations of a text step: native kernels and their torch twins."""
