"""Facts about this machine, from its files and by asking its programs."""
