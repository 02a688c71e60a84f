"""The three ways in which events and commands travel. A transport reports a link that is lost,
and decides nothing about the job.
"""
