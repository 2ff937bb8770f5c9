"""What the benchmark cases share."""
