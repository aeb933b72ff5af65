"""The compiled table, calls and column conversions of `SampleStore`."""
