"""The processes of an attempt, and how they are watched.

One `supervisor` starts a `node` on each machine, which stages that machine's data and starts each `rank`.
"""
