"""`kvrouter plan`: which shape of fleet serves a workload best, and how large it must be."""
