"""The training loop and what surrounds it. `presets` and `events` import no torch."""
