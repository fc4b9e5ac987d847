"""Decides what runs where and when. It is a state machine that reaches the world only through ports.py.

Start at scheduler.py, which gives GPUs to cells. cell.py takes each cell's containers through collection, and
running.py then runs its tests: workers.py starts and feeds the workers, in the order that order.py picks.
"""
