"""Stops the tests, and every Python process that they start, from reaching beyond loopback."""

import os
import sys

LOOPBACK = ("127.0.0.1", "::1", "localhost", None)


def refuse_the_network(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in LOOPBACK and not os.environ.get("CSSL_TEST_DOWNLOADS_A_MODEL"):
        raise RuntimeError(f"A test tried to reach {host}.")


sys.addaudithook(refuse_the_network)
