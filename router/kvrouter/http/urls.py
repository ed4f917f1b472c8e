"""Writes a host and a port as a URL has them."""


def host_and_port(host: str, port: int | str) -> str:
    if ":" in host:
        return f"[{host}]:{port}"  # an IPv6 address
    return f"{host}:{port}"
