"""The race to a validation quality. docs/speed-claim.md has its rules."""
