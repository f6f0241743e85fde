"""This package starts a job's process group and sets up a group's transports."""
