"""Evidence about ranks and nodes: progress, stacks, hardware, and which rank failed first.

The agent sees `Diagnosis`, in feature.py. control/ judges the evidence of all nodes together.
"""
