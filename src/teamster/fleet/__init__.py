"""Turns demand into jobs: a ledger, a pure planner, and the loop that carries its plans out."""
