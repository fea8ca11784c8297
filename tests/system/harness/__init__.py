"""Runs programs on test hosts: network namespaces of our own, and a guest with Linux's drivers.

Commands are lines for bash. `softrnic`, the tools and compiled programs are on their PATH.
"""

from .capture import capture, tshark
from .guest import Guest, guest_on_tap
from .host import CLIENT, CLIENT6, SERVER, SERVER6, Host, veth_pair
from .process import Process, Result, converse, wait_until
from .scenarios import LINKS, pair, same_host, talk
from .stage import DATA, ROOT, TOOLS, compile_c, require

__all__ = [
    "CLIENT",
    "CLIENT6",
    "DATA",
    "LINKS",
    "ROOT",
    "SERVER",
    "SERVER6",
    "TOOLS",
    "Guest",
    "Host",
    "Process",
    "Result",
    "capture",
    "compile_c",
    "converse",
    "guest_on_tap",
    "pair",
    "require",
    "same_host",
    "talk",
    "tshark",
    "veth_pair",
    "wait_until",
]
