"""Running a checkpoint's Jinja template as Transformers does, with limits on its work.

Jinja's sandbox keeps a template from files and from Python's internals. It does not keep one from
looping for hours or from filling the memory, so here each value and each step is counted.
"""

import contextvars
import datetime
import functools
import inspect
import json
import re
from collections.abc import Callable, ItemsView, Iterable, ValuesView
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox
import jinja2.utils
import jinja2.visitor
from jinja2 import nodes

from keras_transformer.errors import InputError

# What any template may use. Both grow with the size of the chat.
_CHARACTERS, _STEPS = 2**20, 2**17
_CHARACTERS_A_STEP = 256
# These can make a value that is as many times larger as an argument says, in a single step.
_MULTIPLYING = frozenset(
    "* batch center expandtabs indent join ljust rjust round slice to_bytes tojson translate "
    "wordwrap zfill".split()
)
_COUNTED = (nodes.Name, nodes.Getattr, nodes.Getitem, nodes.Call, nodes.BinExpr, nodes.Concat)
_COUNTED_LITERALS = (nodes.List, nodes.Tuple, nodes.Dict)


class SandboxedTemplate:
    """A compiled template.

    Attributes:
        names: Those of its variables.
        mentions: Its constants in their order, and the names of the attributes that it looks up.
    """

    def __init__(self, source: str) -> None:
        sandbox = _Sandbox()
        tree = sandbox.parse(source)
        self.names = {name.name for name in tree.find_all(nodes.Name)}
        self.mentions = [each.value for each in tree.find_all(nodes.Const)]
        self.mentions += [each.attr for each in tree.find_all(nodes.Getattr)]
        self._template = sandbox.from_string(_Counting().visit(tree).set_environment(sandbox))

    def render(self, variables: dict[str, Any]) -> str:
        """The variables must hold only JSON's types, since a template can call their methods."""
        token = _budget.set(_Budget(variables))
        try:
            return self._template.render(variables)
        finally:
            _budget.reset(token)


class _Budget:
    """What is left to one rendering."""

    def __init__(self, variables: dict[str, Any]) -> None:
        self._sizes: dict[int, tuple[Any, int]] = {}
        size, count = self.size_of(variables), len(variables["messages"])
        self._room = self._largest = _CHARACTERS + 8 * size + 1000 * count
        # Some templates go through the whole chat again for each message.
        self._steps = _STEPS + 4 * size + count * (1000 + size // 32)

    def size_of(self, value: Any) -> int:
        """About the length of its text, in which a list that is held twice stands twice."""
        if isinstance(value, str | bytes | range):
            return len(value)
        if isinstance(value, int):
            return value.bit_length() // 3
        if not isinstance(value, list | tuple | dict | ItemsView | ValuesView):
            return 1
        if id(value) not in self._sizes:  # The value is kept, so that no other gets its id.
            parts = [*value, *value.values()] if isinstance(value, dict) else value
            self._sizes[id(value)] = value, len(value) + sum(map(self.size_of, parts))
        return self._sizes[id(value)][1]

    def count(self, value: Any) -> Any:
        length = len(value) if isinstance(value, str | bytes | list | tuple | dict) else 0
        self._steps -= 1 + length // _CHARACTERS_A_STEP
        if self._steps < 0:
            raise OverflowError("it takes too many steps")
        if self.size_of(value) > self._largest:
            raise OverflowError("it builds too large a value")
        return value

    def write(self, value: Any) -> Any:
        if callable(value) and not isinstance(value, jinja2.Undefined):
            raise TypeError("it writes a function, which is no text")
        self._room -= self.size_of(value)
        if self._room < 0:
            raise OverflowError("it writes too much")
        return value

    def foresee(self, operation: str, subject: Any, arguments: list[Any]) -> None:
        """Refuses a step whose result would be too large to make first and count afterwards."""
        factors = [abs(a) if isinstance(a, int) else self.size_of(a) for a in arguments]
        size, factor = self.size_of(subject) + 1, max(factors, default=1)
        if operation == "replace" and len(arguments) > 1:
            size = str(subject).count(str(arguments[0])) * self.size_of(arguments[1])
        elif operation in ("%", "format", "format_map") and isinstance(subject, str):
            takes_widths = re.search(r"\*|:[^{}]*\{", subject)
            numbers = re.findall(r"\d+", subject + (str(arguments) if takes_widths else ""))
            widest = max([self.size_of(arguments), *map(int, numbers)])
            size = (subject.count("%") + subject.count("{")) * widest
        elif operation == "*" and isinstance(subject, int):
            size = size if isinstance(arguments[0], int) else subject * factor
        elif operation == "**":
            size *= factor * _CHARACTERS_A_STEP  # Powers are slow long before they are large.
        elif operation in _MULTIPLYING:
            size *= factor
        if size > 16 * self._largest:
            raise OverflowError("it builds too large a value")


_budget = contextvars.ContextVar[_Budget]("budget")


class _Counting(jinja2.visitor.NodeTransformer):
    """Sends each value, each turn of a loop and each piece of output past the budget."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _through("_turns", node.iter)
        if isinstance(node, nodes.Output):
            node.nodes = [_through("_write", each) for each in node.nodes]
        is_read = getattr(node, "ctx", "load") == "load"
        if isinstance(node, _COUNTED + _COUNTED_LITERALS) and is_read:
            return _through("_count", node)
        return node

    def visit_CallBlock(self, node: nodes.CallBlock) -> nodes.Node:
        """Its call must stay a bare one."""
        call = node.call
        self.generic_visit(node)
        node.call = call
        return node


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**", "%"))

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[jinja2.ext.loopcontrols, _GenerationTag],
            optimized=False,  # It would work out constants while it compiles, with no budget.
        )
        self.filters["tojson"] = _to_json
        self.filters = {name: _counted_filter(name, each) for name, each in self.filters.items()}
        counters: dict[str, Callable[[Any, Any], Any]] = {
            "_count": lambda _, value: _budget.get().count(value),
            "_write": lambda _, value: _budget.get().write(value),
            "_turns": lambda _, items: map(_budget.get().count, items),
        }
        # With `pass_context`, a filter is never run ahead of time.
        self.filters |= {name: jinja2.pass_context(each) for name, each in counters.items()}
        del self.globals["lipsum"]
        self.globals |= {
            "dict": _make_dict,
            "namespace": _Namespace,
            "raise_exception": _refuse,
            "strftime_now": _strftime_now,
        }

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        _budget.get().foresee(operator, left, [right])
        return super().call_binop(context, operator, left, right)

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = inspect.unwrap(function)  # The sandbox wraps a string's `format`.
        if isinstance(subject := getattr(method, "__self__", None), str | bytes | int):
            args = _listed(args)
            named = (value for name, value in kwargs.items() if not name.startswith("_"))
            _budget.get().foresee(method.__name__, subject, [*args, *named])
        return super().call(context, function, *args, **kwargs)


def _counted_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = int(hasattr(function, "jinja_pass_arg"))  # Some take Jinja's context before the value.

    @functools.wraps(function)
    def counted(*args: Any, **kwargs: Any) -> Any:
        args, budget = _listed(args), _budget.get()
        budget.foresee(name, args[first], [*args[first + 1 :], *kwargs.values()])
        return budget.count(function(*args, **kwargs))

    return counted


def _listed(values: Iterable[Any]) -> tuple[Any, ...]:
    """A filter such as `map` gives an iterator, whose size cannot be seen."""
    return tuple(list(each) if inspect.isgenerator(each) else each for each in values)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _make_dict(*args: Any, **kwargs: Any) -> dict[Any, Any]:
    """In place of the class, whose methods could change any dictionary."""
    return dict(*args, **kwargs)


def _strftime_now(form: str) -> str:
    return datetime.datetime.now().strftime(form)


def _refuse(reason: object) -> NoReturn:
    raise InputError(f"The model's chat template refuses these messages: {str(reason)!r:.300}")


class _Namespace(jinja2.utils.Namespace):
    """It can grow after it has been counted, so its text does not show what it holds."""

    def __repr__(self) -> str:
        return "<Namespace>"


class _GenerationTag(jinja2.ext.Extension):
    """Some templates put {% generation %} round each answer. It changes no text."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
