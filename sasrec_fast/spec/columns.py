"""The columns of events that a network may read. In each, 0 is for a value that is not known."""

# In histories, a hash of the type's name, which is the same in every log. In a batch, its row.
TYPE = "event"
# The time since the user's previous event: 1, plus the number of these seconds that it reaches.
GAP, GAP_EDGES = "gap", tuple(2.0**power for power in range(27))
# 1 where the next event is known not to be of the target type. So a history's last event asks for that type.
ASIDE = "aside"
