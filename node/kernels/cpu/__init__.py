"""The native CPU back end: AVX2 and AVX-512 kernels in C."""
