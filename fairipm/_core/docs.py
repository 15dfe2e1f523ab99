"""Write a keyword and its help once, beside the code that reads it, and show both where taken."""

import re
from collections.abc import Callable, Iterable
from dataclasses import fields
from functools import wraps
from inspect import Parameter, cleandoc, signature
from typing import Any, TypeVar

Public = TypeVar("Public", bound=Callable[..., Any])
_SECTIONS = "Parameters", "Attributes", "Returns", "See Also", "Examples"


def takes(*groups: tuple[Any, Iterable[str]], like: Any = None) -> Callable[[Public], Public]:
    """Spell out the `**params` of a function, as some fields of each `(dataclass, names)`.

    The function still gets only the keywords that its caller gave, and so can tell one that was
    left out from one that equals the default. `like` lends the help of its other parameters.
    """

    def decorate(function: Public) -> Public:
        own = signature(function)
        parameters = [each for each in own.parameters.values() if each.kind != each.VAR_KEYWORD]
        for record, names in groups:
            parameters += [
                Parameter(f.name, Parameter.KEYWORD_ONLY, default=f.default, annotation=f.type)
                for f in fields(record)
                if f.name in names
            ]
        whole = own.replace(parameters=parameters)

        @wraps(function)
        def checked(*args: Any, **params: Any) -> Any:
            if unknown := params.keys() - whole.parameters.keys():
                name = function.__name__
                raise TypeError(f"{name}() got an unexpected keyword {min(unknown)!r}.")
            return function(*args, **params)

        sources = [record for record, _ in groups] + [like] * (like is not None)
        # On the function itself too, since the API reference looks through the wrapper.
        checked.__signature__ = function.__signature__ = whole  # type: ignore[attr-defined]
        checked.__doc__ = documented(*sources)(function).__doc__
        return checked  # type: ignore[return-value]

    return decorate


def documented(*sources: Any) -> Callable[[Public], Public]:
    """Complete a docstring's parameters from those of the sources, or of a class's own bases."""

    def decorate(public: Public) -> Public:
        others = sources or [b for b in public.__mro__ if b.__module__.startswith("fairipm.")]  # type: ignore[attr-defined]
        own, *inherited = (_sections(each.__doc__ or "") for each in (public, *others))
        parameters, attributes = (
            {k: v for doc in (*inherited[::-1], own) for k, v in _entries(doc.get(title, ""))}
            for title in _SECTIONS[:2]
        )
        names = [name for name in signature(public).parameters if name in parameters]
        own["Parameters"] = "\n".join(parameters[name] for name in names)
        own["Attributes"] = "\n".join(attributes.values())
        parts = [
            f"{title}\n{'-' * len(title)}\n{own[title]}" for title in _SECTIONS if own.get(title)
        ]
        public.__doc__ = "\n\n".join([own[""], *parts])
        return public

    return decorate


def _sections(doc: str) -> dict[str, str]:
    parts = ["", *re.split(r"\n\n(.+)\n-{3,}\n", cleandoc(doc))]
    return dict(zip(parts[::2], parts[1::2], strict=True))


def _entries(section: str) -> list[tuple[str, str]]:
    """Return the first name of each entry, and the entry."""
    return [(match[1], match[0]) for match in re.finditer(r"(?m)^\**(\w+).*(\n    .*)*", section)]
