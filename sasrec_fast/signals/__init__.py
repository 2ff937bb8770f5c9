"""What is counted rather than learnt, and the mixer that adds it to the network's scores."""
