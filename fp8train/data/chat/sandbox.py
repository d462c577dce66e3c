"""Defines the Jinja environment in which chat templates run."""

import datetime
import json
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

_MAX_REPEAT = 2**16
_OF_A_DICT = frozenset(dir(dict))

# Some templates write today's date. The real one would change a run's tokens overnight.
_DATE = datetime.datetime(2024, 7, 26)


class _Generation(jinja2.ext.Extension):
    """The `generation` block, which marks answers in `transformers`. Here it prints its body."""

    tags: ClassVar = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """A Jinja environment like that of `transformers`, with no access to Python or to files."""

    intercepted_binops = frozenset({"*", "**"})

    def __init__(self) -> None:
        extensions = [_Generation, jinja2.ext.loopcontrols]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        self.globals |= {"raise_exception": _refuse, "strftime_now": _DATE.strftime}
        self.filters["tojson"] = lambda x, **options: json.dumps(
            x, **{"ensure_ascii": False} | options
        )

    def getattr(self, obj: Any, attribute: str) -> Any:
        # The usual way tries the attribute first, and its exception is most of a rendering's time.
        if type(obj) is dict and attribute in obj and attribute not in _OF_A_DICT:
            return obj[attribute]
        return super().getattr(obj, attribute)

    def make_globals(self, d: Any) -> Any:
        """Return a plain dictionary, which is faster to copy for each rendering."""
        return {**self.globals, **(d or {})}

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if any(isinstance(x, int) and x > _MAX_REPEAT for x in (left, right)):
            _refuse(f"it applies {operator} to a number above {_MAX_REPEAT:,}")
        return super().call_binop(context, operator, left, right)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
