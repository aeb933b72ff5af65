"""Element specs (dtypes, shapes and nested structure), and the conversion of values to them."""
