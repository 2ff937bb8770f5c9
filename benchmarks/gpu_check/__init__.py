"""`make gpu-check`: all that only a GPU can show. Needs PyTorch, Triton and NumPy, and no data or build."""
