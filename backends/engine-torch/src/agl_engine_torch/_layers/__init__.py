"""Attention, linear layers, norms and the output head, in PyTorch and in C++ for CPUs."""
