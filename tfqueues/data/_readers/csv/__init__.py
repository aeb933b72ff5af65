"""The CSV sources, `read_csv` and `CsvDataset`, and their parser."""
