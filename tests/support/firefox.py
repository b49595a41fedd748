"""Debian's Firefox, driven through its own Marionette protocol. Playwright can drive only a patched Firefox."""

import json

from tests.support import net, programs
from tests.support.process import Process
from tests.support.waiting import wait_until


class Firefox(Process):
    def __init__(self):
        program = programs.find("firefox-esr")
        super().__init__(env={"MOZ_REMOTE_SETTINGS_DEVTOOLS": "1"})
        self.address = net.free_address()
        # With Marionette on, Firefox itself turns off updates and telemetry. These are what is left.
        preferences = {
            "marionette.port": int(self.address.rpartition(":")[2]),
            "services.settings.server": "data:,",
            "network.captive-portal-service.enabled": False,
            "network.connectivity-service.enabled": False,
            "network.dns.disabled": True,
        }
        lines = (f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in preferences.items())
        (self.directory / "user.js").write_text("".join(lines))
        self.command = [program, "--headless", "--marionette", "--no-remote", "--profile", self.directory]
        self._file = None

    def is_ready(self):
        return net.is_listening(self.address)

    def visit(self, url):
        if self._file is None:
            with net.connect(self.address) as sock:
                sock.settimeout(60)
                self._file = sock.makefile("rwb")
            self._receive()
            self._ask("NewSession")
            self._ask("SetWindowRect", width=1280, height=900)
        self._ask("Navigate", url=url)
        return self

    def evaluate(self, function):
        return self._ask("ExecuteScript", script=f"return ({function})()", args=[])["value"]

    def texts(self, selector):
        return self.evaluate(f"() => [...document.querySelectorAll({json.dumps(selector)})].map((n) => n.textContent)")

    def wait_for(self, selector, text):
        wait_until(lambda: any(text in found for found in self.texts(selector)))

    def click(self, selector):
        [element] = self._ask("FindElement", using="css selector", value=selector)["value"].values()
        self._ask("ElementClick", id=element)

    def close(self):
        if self._file is not None:
            self._file.close()
        super().close()

    def _ask(self, command, **parameters):
        message = json.dumps([0, 1, f"WebDriver:{command}", parameters]).encode()
        self._file.write(b"%d:%b" % (len(message), message))
        self._file.flush()
        _, _, error, result = self._receive()
        assert error is None, error
        return result

    def _receive(self):
        length = b""
        while (byte := self._file.read(1)) != b":":
            assert byte, "Firefox closed the connection"
            length += byte
        return json.loads(self._file.read(int(length)))
