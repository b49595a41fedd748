"""The facts of an X.509 certificate."""

from functools import lru_cache

from h2scope.events import Certificate

_USAGES = {"1.3.6.1.5.5.7.3.1": "serverAuth", "1.3.6.1.5.5.7.3.2": "clientAuth"}
_MOST_NAMES = 50


@lru_cache(maxsize=64)
def describe_certificate(der: bytes) -> Certificate | None:
    """None if it cannot be parsed. Empty `usages` means that the certificate does not restrict them."""
    from cryptography import x509  # slow to import, and most runs never see a certificate

    try:
        certificate = x509.load_der_x509_certificate(der)
        names: list[str] = []
        usages: list[str] = []
        for extension in certificate.extensions:
            value = extension.value
            if isinstance(value, x509.SubjectAlternativeName):
                names += value.get_values_for_type(x509.DNSName)
                names += map(str, value.get_values_for_type(x509.IPAddress))
                names += value.get_values_for_type(x509.UniformResourceIdentifier)
            elif isinstance(value, x509.ExtendedKeyUsage):
                usages = [_USAGES.get(usage.dotted_string, usage.dotted_string) for usage in value]
        return Certificate(
            subject=certificate.subject.rfc4514_string()[:512],
            issuer=certificate.issuer.rfc4514_string()[:512],
            names=[name[:255] for name in names[:_MOST_NAMES]],
            not_before=certificate.not_valid_before_utc.strftime("%Y-%m-%dT%H:%M:%SZ"),
            not_after=certificate.not_valid_after_utc.strftime("%Y-%m-%dT%H:%M:%SZ"),
            usages=usages[:_MOST_NAMES],
        )
    except Exception:  # cryptography raises half a dozen unrelated types for malformed input
        return None
