"""Where rows come from: data frames, CSV, Parquet and files of arrays."""
