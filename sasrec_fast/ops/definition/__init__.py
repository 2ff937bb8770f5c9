"""Every op in plain PyTorch. The other back ends are held to these."""
