"""CPython's own tests of sockets, TLS and asyncio streams, with `instrument()` and without.

    python tests/instrument/connections/cpython_suite.py

It needs a Python that has its `test` package, and a network namespace. The tests run outside a run,
and then each as an agent. It lists those whose result `instrument()` changes.
"""

import asyncio
import collections
import json
import socket
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

MODULES = ["test.test_socket", "test.test_ssl", "test.test_asyncio.test_streams"]
LOCAL = {None, "", "localhost", "127.0.0.1", "::1", "0.0.0.0", "::"}
LOOK_UPS = ("getaddrinfo", "gethostbyname", "gethostbyaddr", "getnameinfo", "sethostname")
FAMILIES = (-1, socket.AF_INET, socket.AF_INET6, socket.AF_UNIX)
# These give another host's name straight to a socket, which looks it up before any audit.
LEFT_OUT = ("VSOCK", "idna", "Networked", "test_host_resolution", "HostnameRes", "sethostname")
LEFT_OUT += ("UDPLITE",)  # Many kernels lack it, and its tests then fail without skipping.


def stay_on_loopback(event, args):
    name = event.removeprefix("socket.")
    if name == event:
        return
    if name == "__new__" and args[1] not in FAMILIES:
        raise OSError("only the families of loopback are allowed")
    target = args[0] if name in LOOK_UPS else None
    if name in ("connect", "sendto", "sendmsg") and isinstance(args[1], tuple):
        target = args[1]
    if (target[0] if target and isinstance(target, tuple) else target) not in LOCAL:
        raise unittest.SkipTest("it names another host")


def cases(suite):
    for each in suite:
        yield from cases(each) if isinstance(each, unittest.TestSuite) else [each]


def run_all(is_instrumented, is_in_run, result_file):
    import fcntl
    import struct

    from test import support

    import stallwatch

    with socket.socket() as probe:  # Bring the namespace's loopback up.
        fcntl.ioctl(probe, 0x8914, struct.pack("16sH22x", b"lo", 1))
    support.use_resources = []
    sys.addaudithook(stay_on_loopback)
    if is_instrumented:
        stallwatch.instrument()
    tests = cases(unittest.defaultTestLoader.loadTestsFromNames(MODULES))
    tests = [test for test in tests if not any(word in test.id() for word in LEFT_OUT)]

    def run_one(test):
        unittest.TestSuite([test]).run(result := unittest.TestResult())
        problems = result.errors + result.failures
        return ["failed", problems[0][1]] if problems else ["skipped" if result.skipped else "ok"]

    async def as_agents():
        async with stallwatch.Supervisor() as supervisor:
            return [(await supervisor.run(run_one, test)).value for test in tests]

    results = asyncio.run(as_agents()) if is_in_run else map(run_one, tests)
    Path(result_file).write_text(
        json.dumps(dict(zip((t.id() for t in tests), results, strict=True)))
    )


def results_of(is_instrumented, is_in_run):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "results.json")
        arguments = json.dumps([is_instrumented, is_in_run, str(file)])
        namespace = ["unshare", "--user", "--map-root-user", "--net"]
        command = [*namespace, sys.executable, "-P", __file__, arguments]
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        return json.loads(file.read_text())


def main():
    changed = 0
    for where, is_in_run in (("outside a run", False), ("in a run", True)):
        without, with_it = results_of(False, is_in_run), results_of(True, is_in_run)
        for label, results in (("without", without), ("with", with_it)):
            counts = collections.Counter(result[0] for result in results.values())
            print(f"{where}, {label} instrument(): {dict(counts)}", flush=True)
        for name, result in with_it.items():
            if result[0] != without[name][0]:
                changed += 1
                print(f"CHANGED {name}: {without[name][0]}, then", *result)
    return changed > 0


if __name__ == "__main__":
    sys.exit(run_all(*json.loads(sys.argv[1])) if sys.argv[1:] else main())
