"""`make gpu-work`: counts what a step's Triton kernels do, against the least that it needs. Needs no GPU."""
