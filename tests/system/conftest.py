from collections.abc import Iterator

import pytest
from harness import Host, veth_pair
from harness.host import become_root

become_root()


@pytest.fixture
def host() -> Iterator[Host]:
    """A new host with only its loopback interface."""
    with Host() as new:
        yield new


@pytest.fixture
def hosts() -> Iterator[tuple[Host, Host]]:
    """The hosts SERVER and CLIENT on a veth pair with MTU 1500."""
    with veth_pair() as both:
        yield both
