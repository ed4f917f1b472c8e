"""`kvrouter bench`: open-loop load against an OpenAI endpoint."""
