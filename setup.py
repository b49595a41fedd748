"""Ships rules/, and compiles the hot modules with mypyc where it can. Elsewhere the same source runs uncompiled."""

import os
import sys

from setuptools import setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

HOT_MODULES = [
    "capture/clock.py",
    "capture/files.py",
    "capture/flow.py",
    "capture/follower.py",
    "capture/packets.py",
    "capture/redirects.py",
    "capture/tcp.py",
    "explain/replay.py",
    "connection/calls.py",
    "connection/core.py",
    "connection/http2.py",
    "connection/inspector.py",
    "connection/late/joiner.py",
    "connection/late/strays.py",
    "connection/messages.py",
    "connection/outcomes.py",
    "connection/reader.py",
    "connection/recall.py",
    "connection/reports.py",
    "connection/routine.py",
    "connection/scanner.py",
    "systems/etcd/digests.py",
    "systems/etcd/ranges.py",
    "systems/etcd/readers.py",
    "systems/etcd/state.py",
    "systems/etcd/trail.py",
    "connection/gate.py",
    "app/backlog.py",
    "app/loop_health.py",
    "connection/observer.py",
    "outputs/census.py",
    "outputs/facets.py",
    "outputs/floods.py",
    "outputs/history.py",
    "outputs/log.py",
    "outputs/sink.py",
    "outputs/tally.py",
    "relay/arrears.py",
    "relay/closing.py",
    "relay/dialer.py",
    "relay/errands.py",
    "relay/host.py",
    "relay/leg.py",
    "relay/pair.py",
    "relay/pump.py",
    "relay/server.py",
    "relay/setup.py",
    "relay/sockets.py",
    "relay/tls_session.py",
    "relay/turns.py",
    "rules/book.py",
    "state/buffers.py",
    "state/frame_ring.py",
    "state/ledger.py",
    "state/link.py",
    "state/listener.py",
    "state/load.py",
    "state/scope.py",
    "state/stream.py",
    "state/taps.py",
    "state/usage.py",
    "wire/codes.py",
    "wire/first_bytes.py",
    "wire/frames.py",
    "wire/grpc.py",
    "wire/header_table.py",
    "wire/headers.py",
    "wire/huffman.py",
    "wire/keys.py",
    "wire/protobuf.py",
    "wire/text.py",
    "wire/tls.py",
]


def go_on_uncompiled(error):
    if os.environ.get("H2SCOPE_COMPILE") == "1":
        raise error
    print(f"h2scope: installing uncompiled, which is slower: {error}", file=sys.stderr)


class BuildIfPossible(build_ext):
    """All or nothing, since the compiled modules share one library."""

    def run(self):
        try:
            super().run()
        except Exception as error:
            go_on_uncompiled(error)
            for extension in self.extensions:
                if os.path.exists(path := self.get_ext_fullpath(extension.name)):
                    os.remove(path)
            self.extensions = []


class BuildWithRules(build_py):
    def run(self):
        super().run()
        if not self.editable_mode:
            self.copy_tree("rules", os.path.join(self.build_lib, "h2scope", "scenarios"))


def extensions():
    # An editable install must run the source as it is edited. Asking for metadata needs no C either.
    if os.environ.get("H2SCOPE_COMPILE") == "0" or not {"bdist_wheel", "build", "build_ext"} & set(sys.argv):
        return []
    from mypyc.build import mypycify

    os.environ["MYPYPATH"] = "proxy"
    # The build has none of the dependencies, so it cannot check types as strictly as `make lint` does.
    options = ["--config-file=", "--ignore-missing-imports", "--follow-imports=silent"]
    paths = [f"proxy/h2scope/{module}" for module in HOT_MODULES]
    try:
        made = mypycify([*options, *paths], opt_level="2", debug_level="0", group_name="h2scope.compiled")
    except (Exception, SystemExit) as error:
        go_on_uncompiled(error)
        return []
    if sys.platform == "linux":
        for extension in made:
            # Otherwise no compiled function is inlined, in case another library replaces it, and each
            # call into Python goes through a stub.
            extension.extra_compile_args = [*extension.extra_compile_args, "-fno-semantic-interposition", "-fno-plt"]
    return made


setup(ext_modules=extensions(), cmdclass={"build_ext": BuildIfPossible, "build_py": BuildWithRules})
