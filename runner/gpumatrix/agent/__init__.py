"""What runs inside a container: standard library and pytest only, Python 3.9+, relative imports only.

Start with protocol.py, and then supervisor/main.py. The process that a line runs in decides what it may do:

    supervisor/   talks to the host and keeps the deadlines; imports neither pytest nor the user's code
    forkserver/   has imported pytest, and perhaps the heavy libraries, and is forked for each run of pytest
    worker/       the runs of pytest: collector, workers and controller

plugins/ holds what is known of other packages, and sanitizer/ what is known of compute-sanitizer.
The modules beside this file serve several of those processes, and some the host too.
"""
