"""Single cells: blanks, numbers, spreadsheet errors, and lists or objects that were saved as text."""

import ast
import json
import math
import re
import warnings
from decimal import Decimal
from functools import lru_cache
from typing import Any

_SPREADSHEET_ERROR = re.compile(r"(?i:#(N/[ADB]|NV|NAME\?|DIV/0!))|#[A-Z¡¿][A-ZÀ-ÞА-Я/0_]{2,11}[!?]|Err:5\d\d|#{5,}")
_TOKEN = re.compile(r"""b?'(?:[^'\\]|\\.)*+'|b?"(?:[^"\\]|\\.)*+"|,\s*dtype=[^)]*|[\w.]+\(|[\w.+-]+|\S""", re.DOTALL)


@lru_cache(maxsize=4096)
def normal(name: object) -> str:
    """A column name without its letter case, spaces and hyphens."""
    return re.sub(r"[\s_\-]+", "_", str(name).lstrip("\ufeff").strip().casefold())


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_spreadsheet_error(text: str) -> bool:
    """`#N/A`, `#REF!` and their translations."""
    return bool(_SPREADSHEET_ERROR.fullmatch(text))


def number_text(value: float) -> str:
    """43.0 → `43`, and never an exponent."""
    return format(Decimal(repr(value)).normalize(), "f")


def _printed(text: str) -> Any:
    """A value as Python or NumPy prints it. NumPy leaves out the commas, and Python would join `'a' 'b'` into one."""
    tokens: list[str] = []
    for match in _TOKEN.finditer(text):
        token = match[0]
        if token == "...":
            raise ValueError("part of the list is left out")
        if token[0] == "," and token != ",":
            continue
        if re.fullmatch(r"array\(|np\.\w+\(", token):
            token = "("
        if tokens and tokens[-1] not in "[{(,:" and token not in "]}),:":
            tokens.append(",")
        tokens.append(token)
    with warnings.catch_warnings(action="ignore"):
        return ast.literal_eval("".join(tokens))


def unpacked(value: Any) -> Any:
    """The list or object that a cell holds as text, or else the cell."""
    if isinstance(value, str) and (text := value.strip())[:1] + text[-1:] in ("[]", "{}"):
        for parse in (json.loads, _printed):
            try:
                return parse(text)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value


class Named(int):
    """The number of a `ClassLabel`, which knows the class's name."""

    name: str

    @classmethod
    def among(cls, number: Any, names: list[str]) -> Any:
        """The Hub writes −1 for a row without a label."""
        if not isinstance(number, int) or not 0 <= number < len(names):
            return None if number == -1 else number
        named = cls(number)
        named.name = names[number]
        return named


def with_names(value: Any) -> Any:
    """A cell with the name of each `ClassLabel` in place of its number."""
    if isinstance(value, dict):
        return {name: with_names(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(with_names, value))
    return value.name if isinstance(value, Named) else value


def json_text(value: Any) -> str:
    return json.dumps(as_json(value), ensure_ascii=False).encode(errors="replace").decode()


def as_json(value: Any) -> Any:
    """A cell as JSON can hold it. Bytes and numbers that are not finite become null; dates become text."""
    if isinstance(value, dict):
        return {str(name): as_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, bytes) or (isinstance(value, float) and not math.isfinite(value)):
        return None
    if isinstance(value, Decimal | Named):
        return float(value) if isinstance(value, Decimal) else int(value)
    return value if value is None or isinstance(value, str | int | float) else str(value)
