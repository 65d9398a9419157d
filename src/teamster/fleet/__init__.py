"""Turns demand into jobs: their state, a pure planner, and the loop that carries its plans out."""
