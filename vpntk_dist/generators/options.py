"""Options in a generator's name: `TARGET?key=value&key=value`."""

from vpntk_dist.common.errors import UserError


def split_options(text: str, defaults: dict[str, str]) -> tuple[str, dict[str, str]]:
    """Return the target, and `defaults` updated with the options. Nothing is unescaped, so values can be paths."""
    target, _, query = text.partition("?")
    options = dict(defaults)
    for item in filter(None, query.split("&")):
        key, _, value = item.partition("=")
        if key not in defaults or not value:
            known = ", ".join(f"{name}=VALUE" for name in defaults)
            raise UserError(f"Cannot use the generator option {item!r}. This generator takes {known}, joined by '&'.")
        options[key] = value
    return target, options


def positive_integer(options: dict[str, str], key: str) -> int:
    """The option `key` as an integer of at least 1."""
    value = options[key]
    if not value.isdecimal() or int(value) < 1:
        raise UserError(f"The generator option {key} is {value!r}. Set it to a whole number of at least 1.")
    return int(value)
