"""`distgemm doctor` checks this machine, and writes the results to a report that is safe to share."""
