"""From the ranks' pipes to the console and the log files, without ever blocking the loop."""
