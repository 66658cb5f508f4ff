"""What ties kubetrain to torch.distributed, and to particular releases of torch."""
