"""The operations of a text step: native and Triton kernels, and their torch twins."""
