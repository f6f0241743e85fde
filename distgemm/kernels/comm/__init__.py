"""Device code that communicates through peer memory."""
