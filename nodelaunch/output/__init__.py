"""The relay, the console and the log files."""
