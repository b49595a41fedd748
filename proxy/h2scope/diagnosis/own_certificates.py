"""h2scope's own certificates, checked against the clock before any peer has to refuse them."""

from collections.abc import Iterator

from h2scope.diagnosis.cause import Kind, Outcome, Resolved
from h2scope.diagnosis.certificates import certificate_lines, out_of_date
from h2scope.diagnosis.detector import Detector, sees
from h2scope.events import timestamp
from h2scope.state.observations import Concluded, Tick

# fmt: off
OWN_CERT_EXPIRED = Kind("own-cert-expired", "warning",
    "The certificate in `--listen-cert` or `--cert` has expired, or is not valid yet. h2scope checks at start, after a "
    "reload and as time passes.",
    "Renew the certificate, or correct this machine's clock. h2scope loads the new files without a restart. Until "
    "then, peers that verify it refuse new connections.", needs="a proxy", is_real=True)
# fmt: on
_OPTIONS = {"listener": "--listen-cert", "client": "--cert"}


class OwnCertificates(Detector):
    @sees(Tick, Concluded)
    def check(self, seen: Tick | Concluded) -> Iterator[Outcome]:
        now = self.desk.unix_time()
        for listener in seen.listeners:
            for role, certificate in listener.certificates.items():
                if dates := out_of_date(certificate, now):
                    summary = f"h2scope's own certificate in {_OPTIONS[role]} {dates}"
                    evidence = [*certificate_lines(certificate), f"the clock here says {timestamp(now)[:19]}Z"]
                    yield OWN_CERT_EXPIRED.seen(summary, evidence, "certain", key=role, count=0, listener=listener.name)
                elif self.findings.is_open(OWN_CERT_EXPIRED, listener.name, role):
                    yield Resolved(OWN_CERT_EXPIRED, listener.name, role)
