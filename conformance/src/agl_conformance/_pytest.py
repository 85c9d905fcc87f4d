"""The pytest plugin: `--agl-conformance KIND:NAME` adds a test for each rule."""

from typing import Any

import pytest

from agl import UsageError
from agl_conformance._checking import AbsentHardware, about, check, rules_of, subjects
from agl_conformance._rules import Rule, Subject


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--agl-conformance",
        action="append",
        default=[],
        metavar="KIND:NAME",
        help="check an AGL plugin, with a test for each rule",
    )
    parser.addoption(
        "--agl-set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="as agl-conformance --set",
    )


class _RuleItem(pytest.Item):
    def __init__(self, *, kind: str, rule: Rule, subject: Subject, **node: Any) -> None:
        super().__init__(**node)
        self._arguments = (kind, rule, subject)

    def runtest(self) -> None:
        result = check(*self._arguments)
        if result.status == "unsupported":
            pytest.skip(result.detail)
        if result.status == "failed":
            lines = (
                f"{result.rule}: {result.promise}",
                f"seen: {result.detail}",
                f"fix: {result.fix}",
            )
            pytest.fail("\n".join(lines), pytrace=False)

    def reportinfo(self) -> tuple[str, int, str]:
        return str(self.path), 0, self.name


@pytest.hookimpl(tryfirst=True)  # before -k and -m select
def pytest_collection_modifyitems(session: pytest.Session, items: list[pytest.Item]) -> None:
    given = session.config.getoption("agl_set") or ()
    settings = {key: value for key, _, value in (each.partition("=") for each in given)}
    for target in session.config.getoption("agl_conformance") or ():
        kind, _, name = target.partition(":")
        try:
            found = subjects(kind, name, settings, None)
        except AbsentHardware as error:
            session.warn(pytest.PytestWarning(f"not checked: {error}"))
            continue
        except UsageError as error:
            raise pytest.UsageError(f"--agl-conformance {target}: {error}") from None
        for subject in found:
            for rule in rules_of(kind):
                label = f"{kind}[{about(subject)['title']}]::{rule.name}"
                about_it = {"kind": kind, "rule": rule, "subject": subject}
                items.append(_RuleItem.from_parent(session, name=label, nodeid=label, **about_it))
