"""SASRec's rivals, and SASRec itself without our kernels. All in stock PyTorch."""
