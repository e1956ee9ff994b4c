"""Protection inside a torch.distributed job."""
