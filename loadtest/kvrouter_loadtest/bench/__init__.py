"""Open-loop load over HTTP: against an OpenAI endpoint, or against routers that are started for it."""
