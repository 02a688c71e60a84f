"""Code that runs inside a rank, before its script.

It may run in any interpreter, so it imports nothing else of nodelaunch. Except in a fork server it
also imports only built-in modules: any other would be in sys.modules before the script's folder is
on sys.path, and would hide a file of the user's with that name.
"""
