"""This package moves data between ranks, through peer memory or through torch.distributed."""
