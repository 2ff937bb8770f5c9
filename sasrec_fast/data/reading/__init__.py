"""Everything that needs pyarrow: files and tables in, columns of events out. Imported on first use."""
