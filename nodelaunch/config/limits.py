"""The largest job. Beyond these, a number is taken for a mistake and refused at once."""

MAX_NODES = 65_536
MAX_LOCAL_RANKS = 4_096
