"""Launches, rendezvous and faults, with more ranks than the machine has cores."""
