"""Worker processes that compute whole batches, for `Loader` and `tfqueues.torch.DataLoader`."""
