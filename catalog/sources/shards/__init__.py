"""Read shards, which store many images with their labels: WebDataset tars and Parquet files."""
