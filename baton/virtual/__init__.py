"""The real dispatcher and the real rank cores, on a virtual clock and a virtual network."""
