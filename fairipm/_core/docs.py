"""Write a keyword and its help once, beside the code that reads it, and show both where taken."""

import re
from collections.abc import Callable, Iterable
from dataclasses import fields
from functools import wraps
from inspect import Parameter, Signature, cleandoc, signature
from typing import Any, TypeVar

Public = TypeVar("Public", bound=Callable[..., Any])
_SECTIONS = "Parameters", "Attributes", "Returns", "See Also", "Examples"


def takes(*groups: tuple[Any, Iterable[str]], like: Any = None) -> Callable[[Public], Public]:
    """Spell out the `**params` of a function, as some fields of each `(dataclass, names)`.

    The function still gets only the keywords that its caller gave, and so can tell one that was
    left out from one that equals the default. The help of the function's other parameters is
    copied from the docstring of `like`.
    """

    def decorate(function: Public) -> Public:
        whole = _spelled_out(signature(function), groups)

        @wraps(function)
        def checked(*args: Any, **params: Any) -> Any:
            unknown = params.keys() - whole.parameters.keys()
            if unknown:
                name = function.__name__
                raise TypeError(f"{name}() got an unexpected keyword {min(unknown)!r}.")
            return function(*args, **params)

        sources = [record for record, _ in groups]
        if like is not None:
            sources.append(like)
        checked.__signature__ = whole  # type: ignore[attr-defined]
        # The function itself needs it too, since the API reference looks through the wrapper.
        function.__signature__ = whole  # type: ignore[attr-defined]
        checked.__doc__ = documented(*sources)(function).__doc__
        return checked  # type: ignore[return-value]

    return decorate


def _spelled_out(own: Signature, groups: Iterable[tuple[Any, Iterable[str]]]) -> Signature:
    """Return the signature with the named fields of each dataclass in place of its `**params`."""
    parameters = [each for each in own.parameters.values() if each.kind != each.VAR_KEYWORD]
    for record, names in groups:
        parameters += [
            Parameter(f.name, Parameter.KEYWORD_ONLY, default=f.default, annotation=f.type)
            for f in fields(record)
            if f.name in names
        ]
    return own.replace(parameters=parameters)


def documented(*sources: Any) -> Callable[[Public], Public]:
    """Complete a docstring's parameters from those of the sources, or of a class's own bases."""

    def decorate(public: Public) -> Public:
        lenders = sources or _own_bases(public)
        own = _sections(public)
        docs = [_sections(lender) for lender in reversed(lenders)] + [own]
        parameters = _entries(docs, "Parameters")
        attributes = _entries(docs, "Attributes")
        names = [name for name in signature(public).parameters if name in parameters]
        own["Parameters"] = "\n".join(parameters[name] for name in names)
        own["Attributes"] = "\n".join(attributes.values())
        parts = [
            f"{title}\n{'-' * len(title)}\n{own[title]}" for title in _SECTIONS if own.get(title)
        ]
        public.__doc__ = "\n\n".join([own[""], *parts])
        return public

    return decorate


def _own_bases(cls: Any) -> list[type]:
    """Return a class and those of its bases that fairipm defines, the nearest first."""
    return [base for base in cls.__mro__ if base.__module__.startswith("fairipm.")]


def _sections(owner: Any) -> dict[str, str]:
    """Return the sections of a docstring by their titles. The opening text has the title ""."""
    parts = ["", *re.split(r"\n\n(.+)\n-{3,}\n", cleandoc(owner.__doc__ or ""))]
    return dict(zip(parts[::2], parts[1::2], strict=True))


def _entries(docs: list[dict[str, str]], title: str) -> dict[str, str]:
    """Return the entries under a title, each by its first name. A later docstring overrides."""
    entries = {}
    for sections in docs:
        for match in re.finditer(r"(?m)^\**(\w+).*(\n    .*)*", sections.get(title, "")):
            entries[match[1]] = match[0]
    return entries
