"""How vLLM makes a prompt of a request. Equal tokens need the same rules, whether they are wise or not."""
