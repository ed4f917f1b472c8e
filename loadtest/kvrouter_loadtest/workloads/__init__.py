"""What is sent: traces, generated sessions, and their analysis."""
