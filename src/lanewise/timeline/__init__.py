"""`lw.profile`: when ops, launches and copies ran, on each thread and stream."""
