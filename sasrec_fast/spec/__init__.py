"""What a model and a run are: the config, the settings and packed batches."""
