"""The three ways in which events and commands travel. They decide nothing about the job."""
