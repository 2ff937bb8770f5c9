"""The `cpu` back end: glue between the op contract and the C++ kernels."""
