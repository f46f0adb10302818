"""Ranks: their rendezvous, devices and collectives, and the watchdog that holds every deadline."""
