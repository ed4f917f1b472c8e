"""kvrouter's goodput beside other routers' formulas, in simulation."""
