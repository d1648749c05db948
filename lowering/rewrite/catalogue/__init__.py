"""What ops equal, in plain tensor maths that knows no back end. A rule is a decorated function in any module here.

Rules for one op are tried in the order in which they stand, and before the general ones.
"""

from __future__ import annotations

import importlib
import pkgutil
from functools import cache

from lowering.rewrite.rules import Rules

plugged_in = Rules()  # users' own, which are tried first
_rules = Rules(first=plugged_in)
rule, pattern, general = _rules.rule, _rules.pattern, _rules.general


@cache
def load() -> Rules:
    """Import every module of rules, and with them torch."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return _rules
