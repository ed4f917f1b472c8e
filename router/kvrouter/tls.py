"""Which servers' certificates are accepted. The answer is the same on every version of Python."""

import ssl


def trusting(authority_file: str | None) -> ssl.SSLContext:
    """A client's context that trusts this authority, or with None the system's. Raises OSError."""
    return with_usual_checks(ssl.create_default_context(cafile=authority_file))


def with_usual_checks(context: ssl.SSLContext) -> ssl.SSLContext:
    """Chains, dates and host names are still verified. Python 3.13 changed the default of both flags."""
    # Many private authorities, older Kubernetes clusters' among them, lack extensions that RFC 5280 asks for.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    # The authority that is named may be an intermediate one.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context
