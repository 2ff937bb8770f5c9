"""The `triton` back end: glue between the op contract and the GPU kernels."""
