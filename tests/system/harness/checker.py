"""What the checker may say about a stock program."""

import re

from .process import Result

FOUND = 3
CREDIT_BUFFER = r"RDMA_WRITE .* 4 bytes at 0x[0-9a-f]+, was changed"


def findings(result: Result) -> list[str]:
    """What softrnic said, less its list of leaks."""
    return [line for line in result.stderr.splitlines() if re.match(r"softrnic: (?!leaked)", line)]


def assert_stock_verdict(server: Result, client: Result) -> None:
    """Both ended well under `--check fail`, but for the one real finding that docs/checker.md shows."""
    both = f"{server}\n{client}"
    assert client.status == 0 and not findings(client), both
    returns_credits = "--transport iwarp" in server.command and "ib_send_bw" in server.command
    # It changes its counter too early only if one poll returns the receives for two credits.
    if returns_credits and server.status == FOUND:
        explanation, verdict = findings(server)
        assert re.search(CREDIT_BUFFER, explanation) and verdict.endswith("found: buffer-changed"), both
    else:
        assert server.status == 0 and not findings(server), both
