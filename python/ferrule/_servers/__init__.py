"""Servers as they run: launching, one supervisor for each, and the pool of their copies."""
