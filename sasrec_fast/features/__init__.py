"""What is known of items beside their events: text and vectors, and the rows that follow from them."""
