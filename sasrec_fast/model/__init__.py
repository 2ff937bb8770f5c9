"""The network, its reference, and what every model offers to the trainer."""
