"""Float32 kernels for x86 CPUs, built on first use where there is a C++ compiler.

They do what torch's own are slow at: a few rows times a large weight, attention with a small
batch, and chains of elementwise work. Each has a counterpart in plain torch.
"""
