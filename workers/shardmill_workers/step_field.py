"""`{step}` in a destination, or `{step:06}` for a number that is padded with zeros."""

import re

_FIELD = re.compile(r"\{step(?::0([1-9]\d?)d?)?\}")


def has_step(template: str) -> bool:
    return _FIELD.search(template) is not None


def with_step(template: str, step: int) -> str:
    return _FIELD.sub(lambda field: str(step).zfill(int(field[1] or 0)), template)


def fixed_part(template: str) -> str:
    """What comes before the first field."""
    return _FIELD.split(template)[0]


def step_at(template: str, location: str) -> int | None:
    """The step for which the template gives a place that is, holds or lies in the location."""
    depth = min(template.count("/"), location.count("/")) + 1
    template, location = ("/".join(path.split("/")[:depth]) for path in (template, location))
    digits = re.match(r"[0-9]{1,20}", location[len(fixed_part(template)) :])
    if digits is None or not has_step(template):
        return None
    steps = (int(digits[0][: length + 1]) for length in range(len(digits[0])))
    return next((step for step in steps if with_step(template, step) == location), None)
