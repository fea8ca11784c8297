"""rdma-core's own test suite, against what it gives on Linux's rxe and siw."""

from harness import DATA, Host


def results(report: str) -> dict[str, str]:
    return dict(line.split("\t")[:2] for line in report.splitlines() if not line.startswith("#"))


def passes_of(driver: str) -> set[str]:
    reference = results((DATA / f"reference/pyverbs-{driver}.tsv").read_text())
    return {test for test, result in reference.items() if result == "pass"}


def run_suite(host: Host, transport: str, *only: str) -> dict[str, str]:
    # The suite finds the device's interface in sysfs, so it needs no --netdev of its own.
    suite = f"pyverbs-suite --dev softrnic0 {' '.join(only)}"
    return results(host.run(f"softrnic run --transport {transport} --netdev eth0 -- {suite}", timeout=900).stdout)


def test_roce_passes_all_that_rxe_passes_and_more(hosts: tuple[Host, Host]) -> None:
    ours = run_suite(hosts[0], "roce")
    assert {test: result for test, result in ours.items() if result not in ("pass", "skip")} == {}
    passed = {test for test, result in ours.items() if result == "pass"}
    assert len(passes_of("rxe")) == 97 and passes_of("rxe") <= passed and len(passed) >= 120


def test_iwarp_passes_all_that_siw_passes(hosts: tuple[Host, Host]) -> None:
    wanted = passes_of("siw") | {"tests.test_qp.QPTest.test_query_rc_qp"}
    ours = run_suite(hosts[0], "iwarp", *wanted)
    assert len(wanted) == 29 and {test: ours[test] for test in wanted} == dict.fromkeys(wanted, "pass")
