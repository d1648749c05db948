"""`rules.txt` is held against the catalogue."""

from lowering.targets import forecast
from tests.targets import rule_table


def test_the_table_has_what_the_catalogue_has():
    stored, table = forecast.read_table(), rule_table.Table()
    every = [*rule_table.candidates(), *rule_table.CUSTOM]
    # All of our rules, and a share of PyTorch's, which change only with its version.
    checked = {*filter(rule_table.own_rules, every), *list(stored)[::25], *rule_table.CUSTOM}
    stale = [op for op in sorted(checked) if stored.get(op) != table.rules_of(op)]
    assert stale == [] and stored.keys() <= set(every), "run `python -m tests.targets.rule_table`"
