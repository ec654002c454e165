"""Which names a function's code uses, and how, read from its bytecode."""

import dis
from collections.abc import Iterator
from enum import IntEnum
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple


class Use(IntEnum):
    """How much of a value the code can learn through a name. The highest use counts."""

    APPEND = 1  # nothing: it only appends to it
    MEASURE = 2  # its length, shape and dtype
    ANY = 3


class Names(NamedTuple):
    """What a function, with those defined inside it, names."""

    variables: dict[str, Use]  # globals, and the variables of enclosing functions
    attributes: dict[str, Use]
    globals: set[str]  # those of the variables that are globals or builtins
    imports: set[str]


CONSTRUCTORS = ("__init__", "__new__", "__post_init__")
_APPENDS = ("append", "extend")
_MEASURES = ("shape", "ndim", "size", "dtype")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "STORE_ATTR", "DELETE_ATTR")
_BUILD_CLASSES = ("LOAD", "BUILD_TUPLE")  # what comes before the test of an `except`
_NOISE = ("EXTENDED_ARG", "PRECALL", "PUSH_NULL", "NOP", "MAKE_CELL", "LOAD_CLOSURE")
_EXPRESSION_ENDS = ("STORE", "RETURN", "POP_TOP", "POP_JUMP", "RAISE", "YIELD")
_SHOWING = frozenset("print warn log debug info warning error critical".split())


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _is_call(step: dis.Instruction, arguments: int) -> bool:
    return step.opname == "CALL" and step.arg == arguments


def _use(steps: list[dis.Instruction], index: int) -> Use:
    """Return the use of the value that this instruction loads. What isn't recognised is ANY."""
    following = steps[min(index + 1, len(steps) - 1)]
    if not steps[index].opname.startswith("LOAD"):
        return Use.ANY
    if following.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        if following.argval in _APPENDS:
            return Use.APPEND
        return Use.MEASURE if following.argval in _MEASURES else Use.ANY
    start = index
    while steps[start].opname == "LOAD_ATTR":
        start -= 1
    is_len = steps[start - 1].opname == "LOAD_GLOBAL" and steps[start - 1].argval == "len"
    return Use.MEASURE if is_len and _is_call(following, 1) else Use.ANY


def _makes_text(step: dis.Instruction, named: set[str]) -> bool:
    if step.argval == "str" and "isinstance" in named:  # there it is only a type
        return False
    if step.opname == "LOAD_CONST":
        return isinstance(step.argval, str) and ("%s" in step.argval or "%r" in step.argval)
    is_named = step.opname.startswith("LOAD") and step.argval in ("str", "format", "ascii")
    return is_named or step.opname.startswith("FORMAT_")


@lru_cache(maxsize=4096)
def keeps_text(code: CodeType) -> bool:
    """Whether it turns a value into text, other than to print, log or raise that text."""
    for inner in _codes(code):
        is_made, named = False, set[str]()
        for step in dis.get_instructions(inner):
            is_made |= _makes_text(step, named)
            if step.opcode in dis.hasname:
                named.add(step.argval)
            if step.opname.startswith(_EXPRESSION_ENDS):
                is_shown = step.opname == "POP_TOP" and not _SHOWING.isdisjoint(named)
                if is_made and not is_shown and step.opname != "RAISE_VARARGS":
                    return True
                is_made, named = False, set()
    return False


def raise_use(uses: dict[str, Use], name: str, use: Use) -> None:
    uses[name] = max(uses.get(name, use), use)


@lru_cache(maxsize=4096)
def is_in_try(code: CodeType, offset: int) -> bool:
    """Whether this code may catch an exception from the instruction at this offset."""
    bytecode: Any = dis.Bytecode(code)
    steps, seen = [step for step in bytecode if step.opname not in _NOISE], set()
    while entry := next((e for e in bytecode.exception_entries if e.start <= offset < e.end), None):
        if (offset := entry.target) in seen:
            break
        seen.add(offset)
        handler = [step.opname for step in steps if step.offset >= offset]
        if handler[0] == "PUSH_EXC_INFO":  # an `except`, a `finally` or a `with`
            first_test = next(name for name in handler[1:] if not name.startswith(_BUILD_CLASSES))
            suppresses = first_test == "WITH_EXCEPT_START" and "suppress" in code.co_names
            if suppresses or first_test in ("CHECK_EXC_MATCH", "POP_TOP"):
                return True
    return False


@lru_cache(maxsize=4096)
def axis_read(code: CodeType, offset: int) -> int | None:
    """Return the 1 of `x.shape[1]`, if the instruction at this offset loads such a `.shape`."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in _NOISE]
    at = max(index for index, step in enumerate(steps) if step.offset <= offset)
    if len(steps) < at + 3 or (steps[at].opname, steps[at].argval) != ("LOAD_ATTR", "shape"):
        return None
    constant, then = steps[at + 1 : at + 3]
    subscripts = then.opname == "BINARY_SUBSCR" or then.argrepr == "[]"
    loads = constant.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and type(constant.argval) is int
    return constant.argval if loads and subscripts else None


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    names = Names({}, {}, set(), set())
    for inner in _codes(code):
        steps = [step for step in dis.get_instructions(inner) if step.opname not in _NOISE]
        for index, step in enumerate(steps):
            kind, name = step.opname, step.argval
            if name == inner.co_name and name in CONSTRUCTORS:
                continue  # It calls a base's, which is found with the class.
            if kind in _ATTRIBUTES or kind == "IMPORT_FROM":
                raise_use(names.attributes, name, _use(steps, index))
            elif kind.endswith(("_GLOBAL", "DEREF")) or kind == "LOAD_NAME":
                raise_use(names.variables, name, _use(steps, index))
            elif kind == "IMPORT_NAME":
                names.imports.add(name)
                for part in name.split(".")[1:]:
                    raise_use(names.attributes, part, Use.ANY)
            elif kind == "CONTAINS_OP" or (kind == "COMPARE_OP" and name in ("==", "!=")):
                raise_use(names.attributes, "__eq__", Use.ANY)
            elif kind == "MATCH_CLASS":  # it reads attributes that it doesn't name
                raise_use(names.attributes, "__dict__", Use.ANY)
            if kind.endswith("_GLOBAL") or kind == "LOAD_NAME":
                names.globals.add(name)
    return names
