"""What every launcher runs on: the loop, signals, processes, files, the relay of output, and
facts about this machine.
"""
