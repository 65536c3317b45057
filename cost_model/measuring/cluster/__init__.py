"""Measuring on a Ray cluster.

    the search ── client ──(a socket)── relay ──(Ray)── node ──(a socket)── measuring worker

Only the relay, a process of its own, connects to Ray. So it feeds the nodes while the search
thinks, a caller's own Ray session is not touched, and whatever Ray does when a cluster fails (it
may block, or end its process) becomes an error in the search.
"""
