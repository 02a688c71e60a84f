"""One job on many hosts: a driver here, and an agent on each host."""
