"""`SampleStore`, which passes rows with ragged columns between the tasks of a training loop."""
