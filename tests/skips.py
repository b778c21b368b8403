"""`--expected-skips PATTERN` fails any test that is skipped for another reason, so that CI misses none."""

import re

import pytest


def pytest_addoption(parser):
    parser.addoption("--expected-skips", metavar="PATTERN", help="fail on a skip whose reason does not match")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _judged((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _judged((yield), collector.config)


def _judged(report, config):
    pattern = config.getoption("--expected-skips")
    if pattern is not None and report.skipped:
        _, _, reason = report.longrepr
        if not re.search(pattern, reason):
            report.outcome = "failed"
            report.longrepr = f"An unexpected skip. {reason}"
    return report
