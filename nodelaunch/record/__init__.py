"""What a job tells its owner: on the console, in its records, through hooks and in reports.

The agent sees `Records`, in feature.py.
"""
